"""Tests search, and index updates when videos are added, changed, moved and deleted."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import threading

import numpy as np
import pytest

import vidjax
from benchmarks.fault_injection import read_file_contents
from tests.helpers.videos import (
    encode_video,
    retime_video,
    set_fixed_size_and_mtime,
    write_indexed_images,
)
from tests.helpers.visil import (
    FPS,
    make_blank_video,
    make_scene,
    make_small_model,
    write_resnet_weights,
    write_videos,
)
from vidjax import InputError
from vidjax.cli import main
from vidjax.visil.index import index as index_module
from vidjax.visil.index import localization, store

VIDEO_COUNT = 16


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Each video contains a copy of the query of the same name, from 3 to 8 seconds."""
    directory = tmp_path_factory.mktemp("library")
    for seed in range(VIDEO_COUNT):
        query = make_scene(seed, 5)
        copy = (query * 0.9 + 10).astype(np.uint8)
        segments = [make_scene(100 + seed, 3), copy, make_scene(200 + seed, 2)]
        write_videos(directory / "videos", crf=28, **{f"v{seed:02}": segments})
        write_videos(directory / "queries", **{f"v{seed:02}": query})
    return directory


@pytest.fixture(scope="module")
def index(library, model):
    vidjax.index(library / "videos", library / "index", model)
    return vidjax.Index(library / "index")


@pytest.fixture
def video_directory(library, tmp_path):
    return shutil.copytree(library / "videos", tmp_path / "videos")


def find_best_matches(index, queries):
    return [result["matches"][0]["video"] for result in index.search_each(queries, top=1)]


def test_search_finds_each_clip_with_its_span(index, library):
    for result in index.search_each(library / "queries", top=2):
        first, second = result["matches"]
        assert first["video"] == result["query"]
        assert first["score"] > second["score"]
        np.testing.assert_allclose(first["video_span"], [3, 8], atol=0.6)
        assert first["query_span"] == [0, 5]


def test_shortlist_search_matches_exact_search(index, library, monkeypatch):
    expected = index.search_each(library / "queries", top=1, exact=True)
    monkeypatch.setattr(index_module, "MIN_SHORTLIST_SIZE", 1)
    assert index.search_each(library / "queries", top=1) == expected


def test_index_gives_same_scores_when_built_incrementally(index, library, model, tmp_path):
    def compute_score_matrix(index):
        results = index.compute_scores(library / "queries")
        return [list(scores.values()) for scores in results.values()]

    for path in sorted((library / "videos").iterdir()):
        vidjax.index(path, tmp_path / "incremental", model)
    actual = compute_score_matrix(vidjax.Index(tmp_path / "incremental"))
    np.testing.assert_allclose(actual, compute_score_matrix(index), atol=2e-3)


def test_index_detects_changed_moved_and_deleted_files(
    video_directory, library, model, tmp_path, caplog
):
    index = vidjax.Index(tmp_path / "index", model)
    queries = library / "queries"
    index.add(video_directory)
    (video_directory / "v00.mp4").unlink()
    (video_directory / "v01.mp4").rename(video_directory / "moved.mp4")
    write_videos(video_directory, v02=make_scene(3, 5), new=make_scene(77))
    os.utime(video_directory / "v04.mp4", (1, 1))
    (video_directory / "v05.mp4").write_bytes(b"no longer a video")
    matched_ids = {match["video"] for match in index.search(queries / "v04.mp4", top=99)}
    assert "v04.mp4" in matched_ids
    assert not matched_ids & {"v00.mp4", "v01.mp4", "v02.mp4", "v05.mp4"}
    assert "deleted or changed since indexing" in caplog.text

    counts = index.add(video_directory)
    expected_counts = {"added": 1, "changed": 1, "moved": 1, "removed": 1, "skipped": 1}
    expected_counts |= {"videos": VIDEO_COUNT - 1, "unchanged": VIDEO_COUNT - 4}
    assert counts.items() >= expected_counts.items()
    index = vidjax.Index(tmp_path / "index")
    best_matches = find_best_matches(index, [queries / "v01.mp4", queries / "v03.mp4"])
    assert best_matches == ["moved.mp4", "v02.mp4"]


def test_add_compacts_when_files_are_deleted_but_not_when_drive_is_unmounted(
    video_directory, library, model
):
    index = vidjax.Index(video_directory.parent / "index", model)
    index.add(video_directory)
    unmounted_directory = video_directory.rename(video_directory.parent / "unmounted")
    video_directory.mkdir()
    assert index.add(library / "queries" / "v00.mp4")["removed"] == 0
    assert find_best_matches(index, library / "queries" / "v07.mp4") == ["v07.mp4"]
    video_directory.rmdir()
    unmounted_directory.rename(video_directory)
    for path in sorted(video_directory.iterdir())[:12]:
        path.unlink()
    assert index.add(video_directory)["frames"] == 4 * 10 + 5
    assert sum(path.stat().st_size for path in index.path.glob("codes-*")) == 45 * 4 * 240
    assert find_best_matches(index, library / "queries" / "v13.mp4") == ["v13.mp4"]


def interrupt_add_at_each_write(initial_path, videos, model, *, monkeypatch, error):
    """Checks that `add` recovers from `error` at each write, on copies of an index.

    Returns the number of videos in the index after each interruption.
    """

    def copy_index(name):
        return vidjax.Index(shutil.copytree(initial_path, initial_path.with_name(name)), model)

    original_fsync = os.fsync
    expected_index = copy_index("expected")
    expected_index.add(videos)
    video_counts = []
    for write_count in itertools.count(1):
        countdown = iter(range(write_count, 0, -1))

        def failing_fsync(descriptor, countdown=countdown):
            if next(countdown) == 1:  # The failing write is also truncated.
                os.ftruncate(descriptor, max(os.fstat(descriptor).st_size - 7, 0))
                raise error

        index = copy_index(str(write_count))
        monkeypatch.setattr(os, "fsync", failing_fsync)
        with contextlib.suppress(type(error)):
            index.add(videos)
            break
        monkeypatch.setattr(os, "fsync", original_fsync)
        video_counts.append(len(index))
        index.add(videos)
        assert read_file_contents(index.path) == read_file_contents(expected_index.path)
    return video_counts


def test_add_writes_same_files_when_interrupted_at_any_write(library, model, tmp_path, monkeypatch):
    paths = sorted((library / "videos").iterdir())[:3]
    initial_path = tmp_path / "initial"
    initial_path.mkdir()
    video_counts = interrupt_add_at_each_write(
        initial_path, paths, model, monkeypatch=monkeypatch, error=KeyboardInterrupt()
    )
    assert video_counts == sorted(video_counts)
    assert set(video_counts) == {0, 1, 2, 3}


def test_add_writes_same_files_when_disk_fills_during_move_and_removal(
    model, tmp_path, monkeypatch
):
    videos = {str(seed): make_scene(seed, 2) for seed in range(5)}
    directory = write_videos(tmp_path / "videos", **videos)
    vidjax.index(directory, tmp_path / "initial", model)
    (directory / "0.mp4").unlink()
    moved_directory = directory.rename(tmp_path / "moved")
    error = OSError(errno.ENOSPC, "No space")
    video_counts = interrupt_add_at_each_write(
        tmp_path / "initial", moved_directory, model, monkeypatch=monkeypatch, error=error
    )
    assert video_counts[-1] == 4
    assert "videos-0.jsonl" in error.filename


def test_index_waits_when_another_writer_holds_lock(library, model, tmp_path, caplog):
    with caplog.at_level("INFO", "vidjax"), store.acquire_write_lock(tmp_path):
        writer = threading.Thread(target=vidjax.index, args=(library / "queries", tmp_path, model))
        writer.start()
        while "Waiting for another" not in caplog.text:
            writer.join(0.05)
        assert not store.is_index_directory(tmp_path)
    writer.join()
    assert len(vidjax.Index(tmp_path)) == VIDEO_COUNT


def test_index_rejects_other_model_other_directory_corruption_and_newer_format(
    index, model, tmp_path
):
    other_weights = write_resnet_weights(tmp_path / "other.safetensors", seed=1)
    with pytest.raises(InputError, match="created with a different model"):
        vidjax.Index(index.path, make_small_model(other_weights))
    with pytest.raises(InputError, match="contains different weights"):
        vidjax.Index(index.path, weights=other_weights).search(make_scene(1), fps=FPS)
    with pytest.raises(InputError, match="is not an index"):
        vidjax.Index(tmp_path, model).add(make_scene(1), fps=FPS)
    copy_path = shutil.copytree(index.path, tmp_path / "copy")
    os.truncate(copy_path / "codes-0.bin", 100)
    with pytest.raises(InputError, match="is corrupt"):
        vidjax.Index(copy_path)
    (copy_path / "index.json").write_text('{"version": 3}')
    with pytest.raises(InputError, match="Upgrade vidjax"):
        vidjax.Index(copy_path)


def test_index_supports_single_frame_blank_and_long_arrays(model, tmp_path):
    index = vidjax.Index(tmp_path / "index", model)
    index.add(make_scene(1)[:1], fps=FPS)
    index.add([make_scene(2), make_blank_video(3)], fps=FPS)
    long_video = np.concatenate([make_scene(seed, 3)[::3] for seed in range(10, 70)])
    index.add({"long": long_video}, fps=1)
    assert index.videos == ["0", "1", "2", "long"]
    assert index.search(make_scene(1)[:1], fps=FPS)[0]["video"] == "0"
    assert index.search(make_blank_video(2), fps=FPS) == []
    matches = index.search(long_video[413:418], fps=1)
    assert matches[0]["video"] == "long"
    assert "2" not in [match["video"] for match in matches]
    assert matches[0]["video_span"] == [412.5, 417.5]


def test_search_finds_frame_directory_when_fps_is_integer_and_path_has_brackets(model, tmp_path):
    frame_directory = write_indexed_images(tmp_path / "videos" / "frames", first_index=1365)
    index = vidjax.Index(tmp_path / "lib[2].idx", model)
    index.add(frame_directory.parent, fps=5)
    assert [match["video"] for match in index.search(frame_directory, fps=5)] == ["frames"]
    (index.path / "index.json").unlink()
    with pytest.raises(InputError, match=r"is missing index\.json"):
        vidjax.Index(index.path, model).add(frame_directory.parent)


def test_add_keeps_both_videos_when_two_directories_have_same_file_name(model, tmp_path):
    index = vidjax.Index(tmp_path / "index", model)
    for _ in range(2):
        for seed in 1, 2:
            index.add(write_videos(tmp_path / str(seed), a=make_scene(seed)))
    assert index.videos == ["a.mp4", str(tmp_path / "2" / "a.mp4")]


def test_search_retrieves_same_class_when_extractor_is_trained_backbone(
    classifier_run, moving_videos, tmp_path
):
    vidjax.index(moving_videos / "train", tmp_path / "index", classifier_run)
    results = vidjax.search(tmp_path / "index", moving_videos / "test", top=1)
    is_same_class = [result["matches"][0]["video"][:4] == result["query"][:4] for result in results]
    assert np.mean(is_same_class) >= 0.75


@pytest.mark.parametrize("speed", [0.5, 1, 1.5, -1])
def test_find_matching_frames_recovers_segment_at_each_speed(speed):
    matrix = np.random.default_rng(0).uniform(0, 0.15, (40, 300))
    rows = np.arange(10, 31)
    matrix[rows, np.floor(100.5 + speed * (rows - 10)).astype(int)] = 0.7
    row_span, column_span = localization.find_matching_frames(matrix)
    assert row_span == (10, 30)
    np.testing.assert_allclose(column_span, sorted([100, 100 + 20 * speed]), atol=0.6)


def test_index_search_and_score_commands_evaluate_benchmark(index, library, tmp_path, capsys):
    shutil.copytree(index.path, tmp_path / "index")
    for prefix, directory_name in ("d", "videos"), ("q", "queries"):
        lines = [
            f"{prefix}{seed}\t{library / directory_name}/v{seed:02}.mp4\n"
            for seed in range(VIDEO_COUNT)
        ]
        (tmp_path / f"{prefix}.txt").write_text("".join(lines))
    labels = {f"q{seed}": {"ND": [f"d{seed}"], "IS": ["missing"]} for seed in range(VIDEO_COUNT)}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    commands = (
        "index {0}/d.txt {0}/index",
        "search {0}/index {0}/q.txt --out {0}/results.json",
        "score {0}/results.json --labels {0}/labels.json --json",
    )
    assert [main(command.format(tmp_path).split()) for command in commands] == [0, 0, 0]
    metrics = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert metrics == {"DSVR": 1, "CSVR": 1, "ISVR": 1, "queries": VIDEO_COUNT}
    overwrite_labels_command = commands[1].replace("results", "labels")
    assert main(overwrite_labels_command.format(tmp_path).split()) == 2
    assert main(["search", str(tmp_path / "index"), str(library / "queries" / "v03.mp4")]) == 0
    assert "d3" in capsys.readouterr().out.splitlines()[1]


def test_add_removes_stale_videos_when_library_moves_or_is_pruned(video_directory, model, tmp_path):
    index = vidjax.Index(tmp_path / "index", model)
    index.add(video_directory)
    moved_directory = video_directory.rename(tmp_path / "moved")
    write_videos(moved_directory, v00=make_scene(77))
    (moved_directory / "v01.mp4").unlink()
    index.add(moved_directory)
    assert sorted(index.videos) == sorted(path.name for path in moved_directory.iterdir())
    shutil.rmtree(moved_directory)
    assert main(["index", "--prune", str(index.path)]) == 0
    assert index.videos == index.duplicates() == index.search(make_scene(1), fps=FPS) == []
    (index.path / "index.json").unlink()
    with pytest.raises(InputError, match=r"is missing index\.json"):
        vidjax.Index(index.path, model).add(make_scene(1), fps=FPS)


def test_index_separates_prepared_directories_and_reports_spans_in_file_time(
    library, model, tmp_path
):
    index = vidjax.Index(tmp_path / "index", model)
    for seed in 50, 51:
        directory = write_videos(tmp_path / str(seed), a=make_scene(seed))
        vidjax.prepare(directory, tmp_path / f"prepared{seed}")
        index.add(tmp_path / f"prepared{seed}")
    (tmp_path / "table.csv").write_text(f"path,start\n{library}/videos/v00.mp4,2\n")
    assert index.add(tmp_path / "table.csv")["videos"] == 3
    assert index.search(library / "queries" / "v00.mp4")[0]["video_span"] == [2.5, 7.5]


def test_add_encodes_a_replacement_with_the_same_size_and_modification_time(model, tmp_path):
    directory = write_videos(tmp_path / "videos", a=make_scene(1, 2), b=make_scene(2, 2))
    set_fixed_size_and_mtime(directory / "a.mp4")
    index = vidjax.Index(tmp_path / "index", model)
    index.add(directory)
    set_fixed_size_and_mtime(write_videos(directory, a=make_scene(3, 2)) / "a.mp4")
    (directory / "b.mp4").chmod(0o600)
    assert [match["video"] for match in index.search(make_scene(1, 2), fps=FPS)] == ["b.mp4"]
    assert index.add(directory).items() >= {"changed": 1, "unchanged": 1}.items()
    query_path = write_videos(tmp_path, query=make_scene(3, 2)) / "query.mp4"
    assert index.compute_scores(query_path).popitem()[1]["a.mp4"] > 0.999


def test_add_decodes_nothing_when_library_is_restored_from_a_copy(
    video_directory, model, tmp_path, monkeypatch
):
    index = vidjax.Index(tmp_path / "index", model)
    index.add(video_directory)
    shutil.copytree(video_directory.rename(tmp_path / "backup"), video_directory)
    monkeypatch.setattr(model.extractor, "iter_clips", None)
    assert index.add(video_directory)["unchanged"] == VIDEO_COUNT


def test_index_and_search_report_a_truncated_video_each_time(model, tmp_path, caplog):
    path = encode_video(tmp_path / "videos" / "cut.mkv", make_scene(1), FPS)
    os.truncate(path, path.stat().st_size * 2 // 3)
    write_videos(path.parent, intact=make_scene(2, 2))
    index = vidjax.Index(tmp_path / "index", model)
    for _ in range(2):
        caplog.clear()
        assert index.add(path.parent)["damaged"] == 1
        assert caplog.text.count("cut.mkv: damaged") == 1
    caplog.clear()
    assert ["damaged" in result for result in index.search_each(path.parent)] == [True, False]
    assert "cut.mkv: damaged" in caplog.text


def test_index_counts_the_duration_of_a_held_last_frame(model, tmp_path):
    source_path = encode_video(tmp_path / "even.mp4", make_scene(1, 2), FPS, options={"bf": "0"})
    path = retime_video(source_path, tmp_path / "held.mp4", last_duration=6)
    index = vidjax.Index(tmp_path / "index", model)
    assert index.add(path)["frames"] == 8
    assert index.search(path)[0]["video_span"] == [0, 7.9]
