"""Tests the reports of `search` and `duplicates`, and the validation of report paths."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import vidjax
from tests.helpers.report_pages import MARKUP_NAME, SPECIAL_NAMES, decode_images, get_displayed_name
from tests.helpers.visil import FPS, make_scene, write_videos
from vidjax.cli import main

SOURCE_VIDEO = np.concatenate([make_scene(seed, 4) for seed in range(3)])


@pytest.fixture
def index_path(model, tmp_path):
    """An index of the source video, a duplicate, an excerpt and two others, with special names."""
    videos = write_videos(
        tmp_path / "videos",
        v0=SOURCE_VIDEO,
        v2=SOURCE_VIDEO[40:80],
        v3=make_scene(7, 4),
        v4=make_scene(8, 4),
    )
    write_videos(videos, crf=26, v1=SOURCE_VIDEO)
    for index, name in enumerate(SPECIAL_NAMES):
        (videos / f"v{index}.mp4").rename(videos / f"{name}.mp4")
    vidjax.index(videos, tmp_path / "index", model)
    return tmp_path / "index"


def find_nearest_frame_indices(images):
    return [int(np.abs(SOURCE_VIDEO - image).mean((1, 2, 3)).argmin()) for image in images]


@pytest.mark.parametrize("direction", [1, -1])
def test_search_report_shows_aligned_frames_of_both_videos(
    index_path, tmp_path, open_report, direction
):
    query, path = SOURCE_VIDEO[20:100][::direction], tmp_path / "new directory" / "matches.html"
    results = vidjax.search(index_path, query, fps=FPS, report=path)
    assert results == vidjax.search(index_path, query, fps=FPS)
    page = open_report(path)
    names = [get_displayed_name(match["video"]) for match in results[0]["matches"]]
    assert page.locator(".match > p bdi").all_text_contents() == names

    first_match = page.locator(".match").first
    query_indices, video_indices = np.split(
        np.array(find_nearest_frame_indices(decode_images(first_match, ".strip img"))), 2
    )
    assert (direction * np.diff(query_indices) > 10).all()
    assert np.abs(query_indices - video_indices).max() <= (1 if direction == 1 else 0.5 * FPS)
    (matrix,) = decode_images(first_match, ".matrix img")[0]
    assert matrix.shape == (8, 12, 3)
    seconds = np.arange(20, 100)[::direction][::FPS] / FPS
    assert np.array_equal(matrix[..., 1].argmax(1) // 4, seconds // 4)  # The same scene.


def test_search_report_shows_matrix_when_frames_are_unavailable(index_path, tmp_path, open_report):
    vidjax.Index(index_path).add({"live": SOURCE_VIDEO[:60]}, fps=FPS)
    moved_directory = shutil.move(tmp_path / "videos", tmp_path / "moved")
    query, path = f"{moved_directory}/{MARKUP_NAME}.mp4", tmp_path / "matches.html"
    assert main(["search", str(index_path), query, "--json", "--report", str(path)]) == 0
    page = open_report(path)
    messages = page.locator(".unavailable").all_text_contents()
    assert sum("has moved" in message for message in messages) == 5 == len(messages) - 1
    assert page.locator(".matrix img").count() == 6
    assert page.locator(".strip img").count() == 6 * 4


def test_duplicates_report_compares_each_match_with_first_file(index_path, tmp_path, open_report):
    (group,) = vidjax.duplicates(index_path, report=tmp_path / "copies.html")
    page = open_report(tmp_path / "copies.html")
    assert page.inner_text("h2") == group["videos"][0] == f"{MARKUP_NAME}.mp4"
    rows = page.locator(".group tbody tr").all()
    for row, path in zip(rows, map(Path, group["paths"]), strict=True):
        date = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(path.stat().st_mtime))
        expected_cells = ["96x72", "10", "h264", f"{path.stat().st_size:,}", date]
        assert row.locator("td").all_text_contents()[1:] == expected_cells
    copy, excerpt = page.locator(".match").all()
    assert "Full duplicate" in copy.inner_text() and SPECIAL_NAMES[1] in copy.inner_text()
    assert "Excerpt of 0:04 to 0:08" in excerpt.inner_text()
    frames = find_nearest_frame_indices(decode_images(excerpt, ".strip img"))
    assert frames == pytest.approx([45, 55, 65, 75] * 2, abs=1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.html", "is not a vidjax report"),
        ("film.mp4", "expected a file with the suffix .html"),
        ("mine.html/inner.html", "mine.html exists, and is not a directory"),
    ],
)
@pytest.mark.parametrize(
    "command", ["search a b", "duplicates a", "compare a", "sweep a", "adapt a"]
)
def test_subcommand_fails_before_any_work_when_report_path_is_invalid(
    command, name, message, tmp_path, capsys
):
    (tmp_path / "mine.html").write_text("<p>Mine</p>")
    assert main([*command.split(), "--report", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "mine.html").read_text() == "<p>Mine</p>"
