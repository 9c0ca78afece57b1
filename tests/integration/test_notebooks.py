"""Runs every notebook in a real kernel, with a stub of `google.colab`."""

import html
import importlib.metadata
import re
import shutil
import subprocess
import sys
import types

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from data_pipelines.storage.cache import get_cache_directory
from tests.helpers.paths import PROJECT_DIRECTORY

pytestmark = pytest.mark.slow

NOTEBOOK_NAMES = ["adaptation", "pretrain_and_finetune", "search", "youtube8m"]
COLAB_STUB_SOURCE = """
import os, pathlib, sys, types
sys.path.insert(0, {root!r})
from tests.helpers.small_scale import use_small_scale

os.chdir({content_directory!r})
mount = lambda path, makedirs=os.makedirs: makedirs(path + "/MyDrive", exist_ok=True)
colab = sys.modules["google.colab"] = types.ModuleType("google.colab")
colab.drive = types.SimpleNamespace(mount=mount)
colab.cache_directory = pathlib.Path("drive/MyDrive/vidjax-runs/demo/cache").absolute()
colab.patches = use_small_scale(colab.cache_directory, write_reports=True)
colab.patches.__enter__()
"""


def read_notebook(name):
    return nbformat.read(PROJECT_DIRECTORY / "notebooks" / f"{name}.ipynb", as_version=4)


def read_cell_source(name, cell_id):
    return next(cell for cell in read_notebook(name).cells if cell.id == cell_id).source


@pytest.fixture(scope="module")
def content_directory(tmp_path_factory):
    """The kernel's working directory, which is /content in Colab."""
    return tmp_path_factory.mktemp("content")


@pytest.fixture(scope="module")
def run_notebook(cache_directory, content_directory, tmp_path_factory):
    """Runs a notebook with overridden settings, and returns its text and HTML outputs."""
    socket_prefix = str(tmp_path_factory.mktemp("ipc") / "k")
    manager = AsyncKernelManager(kernel_name="python3", transport="ipc", ip=socket_prefix)
    client = NotebookClient(nbformat.v4.new_notebook(), manager)

    def execute_cells(code, *cells):
        client.nb.cells = cells = [nbformat.v4.new_code_cell(code), *cells]
        for index, cell in enumerate(cells):
            client.execute_cell(cell, index)

    def run(name, **overrides):
        notebook = read_notebook(name)
        assignments = "".join(f"\n{key} = {value!r}" for key, value in overrides.items())
        next(cell for cell in notebook.cells if cell.id == "settings").source += assignments
        execute_cells("%reset -f", *notebook.cells)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        displays = [output.get("data", {"text/plain": output.get("text")}) for output in outputs]
        pages = [html.unescape(data["text/html"]) for data in displays if "text/html" in data]
        assert all("<iframe" in page and "data:image/" in page for page in pages)
        return "".join(data["text/plain"] for data in displays), pages

    with client.setup_kernel(cleanup_kc=True):
        execute_cells(
            COLAB_STUB_SOURCE.format(
                root=str(PROJECT_DIRECTORY), content_directory=str(content_directory)
            )
        )
        yield run


def test_notebooks_have_no_outputs_and_share_setup_cell():
    assert (
        sorted(path.stem for path in PROJECT_DIRECTORY.glob("notebooks/*.ipynb")) == NOTEBOOK_NAMES
    )
    for name in NOTEBOOK_NAMES:
        nbformat.validate(notebook := read_notebook(name))
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )
        assert read_cell_source(name, "setup") == read_cell_source(NOTEBOOK_NAMES[0], "setup")


def test_pretraining_notebook_shows_both_reports_and_stores_runs_on_drive(
    run_notebook, content_directory
):
    text, pages = run_notebook("pretrain_and_finetune")
    assert len(pages) == 2
    assert "ranking_accuracy" in pages[0]
    assert "top_1" in pages[1]
    assert re.search(r"comets_00.mp4 {'\w+': 0.\d+", text)
    assert [path.name for path in content_directory.iterdir()] == ["drive"]
    checkpoints = list(
        content_directory.glob("drive/MyDrive/vidjax-runs/demo/small/*/checkpoints/*")
    )
    assert len(checkpoints) == 2


def test_youtube8m_notebook_scores_submission(run_notebook):
    text, pages = run_notebook("youtube8m")
    assert "yt8m_moe" in pages[1]
    assert "'gap': 0." in text


def test_youtube8m_notebook_extracts_features_when_data_is_raw_videos(
    run_notebook, content_directory, moving_videos
):
    drive = content_directory / "drive/MyDrive"
    shutil.copytree(moving_videos, drive / "own")
    shutil.copytree(*(drive / f"vidjax-runs/{name}/cache/weights" for name in ("demo", "own")))
    text, _ = run_notebook("youtube8m", DATA="drive/MyDrive/own")
    assert "'gap': " in text
    assert list(drive.glob("vidjax-runs/own/cache/features/*/*"))


def test_search_notebook_finds_queries_and_duplicates(run_notebook):
    text, pages = run_notebook("search")
    assert "in scene_5.mp4" in text
    assert "['scene_0.mp4', 'scene_0_halved.mp4']" in text
    assert len(pages) == 2


def test_adaptation_notebook_scores_stream(run_notebook):
    text, pages = run_notebook("adaptation")
    assert "'top_1_unadapted'" in text
    assert "defocus" in pages[1]


@pytest.fixture
def run_setup_cell(tmp_path, monkeypatch):
    """Runs the first two cells with Colab's packages but no vidjax. Returns pip's requirements."""
    versions = {"jax": "0.11.1", "jaxlib": "0.11.1", "numpy": "2.1.3", "flax": "0.11.2"}
    packages = [
        types.SimpleNamespace(name=name, version=version) for name, version in versions.items()
    ]
    pip_commands = []

    def fake_pip(command, **_):
        pip_commands.append(command)
        return subprocess.CompletedProcess(command, "broken" in command[-4], "", "no such commit")

    def run(**overrides):
        namespace = {}
        exec(read_cell_source(NOTEBOOK_NAMES[0], "settings"), namespace)
        exec(read_cell_source(NOTEBOOK_NAMES[0], "setup"), namespace | overrides)
        return pip_commands[0][pip_commands[0].index("--quiet") + 1 :]

    monkeypatch.setattr(importlib.metadata, "distributions", lambda: packages)
    monkeypatch.setattr(subprocess, "run", fake_pip)
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.chdir(tmp_path)
    return run


def test_setup_cell_pins_preinstalled_jax_and_numpy(run_setup_cell):
    url = "git+file:///vidjax"
    assert run_setup_cell(SOURCE=url) == [url, "jax==0.11.1", "jaxlib==0.11.1", "numpy==2.1.3"]


def test_setup_cell_installs_checkout_by_path_and_rejects_package_name(run_setup_cell, tmp_path):
    with pytest.raises(ValueError, match="Set SOURCE"):
        run_setup_cell(SOURCE="vidjax")
    (tmp_path / "vidjax").mkdir()
    shutil.copy(PROJECT_DIRECTORY / "pyproject.toml", tmp_path / "vidjax")
    assert run_setup_cell(SOURCE="vidjax")[0] == str(tmp_path / "vidjax")


def test_setup_cell_uses_distinct_work_directories_when_data_names_are_equal(tmp_path, monkeypatch):
    def get_work_directory(data):
        namespace = {}
        exec(read_cell_source(NOTEBOOK_NAMES[0], "settings"), namespace)
        namespace["DATA"] = data
        exec(read_cell_source(NOTEBOOK_NAMES[0], "setup"), namespace)
        return namespace["output_directory"]

    monkeypatch.chdir(tmp_path)
    work_directories = {
        get_work_directory(data) for data in ("a/videos", "b/videos", "/b/videos", "c.v1", "c.v2")
    }
    assert len(work_directories) == 5
    assert {path.parent for path in work_directories} == {tmp_path / "runs"}


def test_setup_cell_raises_pip_error_when_install_fails(run_setup_cell):
    with pytest.raises(RuntimeError, match="no such commit"):
        run_setup_cell(SOURCE="git+file:///broken")


def test_setup_cell_keeps_cache_off_drive_when_data_is_set(run_setup_cell, monkeypatch):
    drive = types.SimpleNamespace(mount=lambda path: None)
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(drive=drive))
    monkeypatch.setenv("VIDJAX_CACHE", "drive/left-by-the-demo")
    run_setup_cell(SOURCE="git+file:///vidjax", DATA="drive/MyDrive/clips")
    assert "drive" not in get_cache_directory().parts
