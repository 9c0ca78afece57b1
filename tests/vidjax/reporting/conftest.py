"""Fixtures that open reports in a browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import vidjax
from data_pipelines.synthetic.videos import write_video
from tests.helpers.recipes import make_drifting_frames, make_shallow_config
from tests.helpers.report_pages import MARKUP_NAME, SPECIAL_NAMES
from tests.vidjax.visil.conftest import model, weights  # noqa: F401

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright's event loop must stop before checkpoints are saved."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("There is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield (
            chromium_browser := playwright.chromium.launch(
                executable_path=chromium, args=OFFLINE_FLAGS
            )
        )
        chromium_browser.close()


@pytest.fixture
def open_report(browser):
    """Returns a function that opens a report in a phone-sized window and checks its invariants."""

    def open_and_check(path):
        page = browser.new_page(viewport={"width": 360, "height": 700})
        events = []
        uri = Path(path).as_uri()
        page.on("request", lambda request: request.url == uri or events.append(request.url))
        for event_type in "console", "pageerror", "dialog":
            page.on(event_type, events.append)
        page.goto(uri)
        page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
        assert page.locator("script, [onerror], [src]:not([src^='data:image/'])").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not events
        assert os.path.getsize(path) < 2e6
        return page

    return open_and_check


@pytest.fixture(scope="session")
def special_names_run(cache_directory, tmp_path_factory):
    """A read-only classifier run whose classes and files are named after `SPECIAL_NAMES`."""
    video_directory = tmp_path_factory.mktemp("special_names")
    for split, seeds in ("train", range(3)), ("test", range(3, 5)):
        for class_index, name in enumerate(SPECIAL_NAMES):
            (class_directory := video_directory / split / name).mkdir(parents=True)
            for seed in seeds:
                frames = np.ascontiguousarray(
                    make_drifting_frames(10 * class_index + seed, 20, (24, 32))
                )
                write_video(temporary_path := video_directory / "new.mp4", frames)
                temporary_path.rename(class_directory / f"{seed}{name}.mp4")
    config = make_shallow_config("finetune", steps=20, log_every=2, report=True, eval__every=10)
    return vidjax.train(config, video_directory, tmp_path_factory.mktemp("runs") / MARKUP_NAME)
