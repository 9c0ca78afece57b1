"""Tests which videos are reported as duplicates, and which one is ranked as the original."""

import html
import os
import shutil

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

import vidjax
from data_pipelines.synthetic.videos import write_video
from tests.helpers.visil import FPS, make_blank_video, make_scene, write_videos
from vidjax.cli import main
from vidjax.cli.output import print_duplicates


def resize_frames(frames, size):
    return np.array([Image.fromarray(frame).resize(size[::-1]) for frame in frames])


def repeat_first_frame(frames, count):
    return frames[[0] * count]


def set_old_mtime(path):
    os.utime(path, (1e9, 1e9))


def write_with_tone(source_path, path, frequency):
    """Copies the video stream of `source_path`, and adds three seconds of a sine wave."""
    samples = np.sin(2 * np.pi * frequency * np.arange(48_000) / 16_000, dtype=np.float32) / 4
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate, frame.pts = 16_000, 0
    with av.open(source_path) as source, av.open(path, "w") as container:
        video = container.add_stream_from_template(source.streams.video[0])
        audio = container.add_stream("aac", 16_000, layout="mono")
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = video
                container.mux(packet)
        container.mux([*audio.encode(frame), *audio.encode()])


def find_groups(directory, model):
    """Indexes `directory`, and returns `{"original copy ...": [excerpt, ...]}` of file stems."""
    vidjax.index(directory, directory / "index", model)
    return {
        " ".join(group["videos"]).replace(".mp4", ""): sorted(
            excerpt["video"].removesuffix(".mp4") for excerpt in group["excerpts"]
        )
        for group in vidjax.duplicates(directory / "index")
    }


def test_duplicates_groups_full_copies_with_original_first(model, tmp_path):
    original = make_scene(1, 8, size=(144, 192))
    small = resize_frames(original, (72, 96))
    write_videos(tmp_path, z_original=original, small=small, other=make_scene(2, 8))
    write_videos(tmp_path, crf=24, mirrored=original[:, :, ::-1])
    write_videos(tmp_path, crf=24, boxed=np.pad(original, [(0, 0), (24, 24), (0, 0), (0, 0)]))
    write_videos(tmp_path, crf=5, cropped=resize_frames(original[:, 10:-10, 14:-14], (216, 288)))
    (names,) = map(str.split, find_groups(tmp_path, model))
    assert names[0] == "z_original"
    assert set(names[1:-2]) == {"mirrored", "boxed"}
    assert names[-2:] == ["small", "cropped"]


def test_duplicates_ranks_original_first_when_copies_have_more_bytes_pixels_or_frames(
    model, tmp_path, capsys
):
    write_videos(tmp_path, crf=23, z=make_scene(1, 4))
    with av.open(tmp_path / "z.mp4") as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    write_videos(tmp_path, crf=8, high_bit_rate=frames, upscaled=resize_frames(frames, (144, 192)))
    write_video(tmp_path / "repeated.mp4", frames.repeat(2, 0), 2 * FPS)
    with av.open(tmp_path / "transcoded.avi", "w") as container:
        stream = container.add_stream("mpeg4", FPS, width=96, height=72, bit_rate=400_000)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    set_old_mtime(tmp_path / "z.mp4")
    vidjax.index(tmp_path, tmp_path / "index", model)
    assert main(["duplicates", str(tmp_path / "index")]) == 0
    original_line, *copy_lines = capsys.readouterr().out.splitlines()[:5]
    size = (tmp_path / "z.mp4").stat().st_size
    assert original_line.endswith(f"96x72, 10 fps, h264, {size:,} bytes, 2001-09-09T01:46:40+00:00")
    assert all(line.startswith("copy") for line in copy_lines)
    assert sum("mpeg4" in line for line in copy_lines) == 1


def test_duplicates_ranks_original_first_when_copy_has_logo_on_border(model, tmp_path):
    original = np.pad(make_scene(1, 4, size=(144, 144)), [(0, 0), (0, 0), (24, 24), (0, 0)])
    watermarked = original.copy()
    watermarked[:, 4:16, 2:22] = 255
    write_videos(tmp_path, z=original, watermarked=watermarked)
    set_old_mtime(tmp_path / "z.mp4")
    assert find_groups(tmp_path, model) == {"z watermarked": []}


@pytest.mark.parametrize("degradation", ["pixels", "sharpness", "frames"])
def test_duplicates_ranks_original_first_when_degraded_copy_is_older(model, tmp_path, degradation):
    original = make_scene(1, 4, size=(144, 192))
    small = resize_frames(original, (72, 96))
    frames, fps = {
        "pixels": (small, FPS),
        "sharpness": (resize_frames(small, (144, 192)), FPS),
        "frames": (original[::2], FPS // 2),
    }[degradation]
    write_videos(tmp_path, z=original)
    write_video(tmp_path / "a.mp4", frames, fps)
    set_old_mtime(tmp_path / "a.mp4")
    assert find_groups(tmp_path, model) == {"z a": []}


@pytest.mark.parametrize("fps", [15, 24])
def test_duplicates_matches_frame_rate_conversion_when_motion_is_fast(model, tmp_path, fps):
    original, other = (make_scene(seed, 18, camera=9)[::2] for seed in (1, 2))
    write_video(tmp_path / "original.mp4", original, 30)
    write_video(tmp_path / "other.mp4", other, 30)
    frame_indices = ((np.arange(3 * fps) + 0.5) * 30 / fps).astype(int)
    write_video(tmp_path / "converted.mp4", original[frame_indices], fps)
    assert find_groups(tmp_path, model) == {"original converted": []}


def test_duplicates_separates_recordings_from_one_fixed_camera(model, tmp_path):
    write_videos(tmp_path, **{f"day{seed}": make_scene(seed, 6, camera=9) for seed in range(8)})
    write_videos(tmp_path, crf=26, reencoded=make_scene(3, 6, camera=9))
    scene = make_scene(1, 1, camera=9)
    write_videos(
        tmp_path, static1=repeat_first_frame(scene, 60), static2=repeat_first_frame(scene, 61)
    )
    assert find_groups(tmp_path, model) == {"day3 reencoded": []}


def test_duplicates_is_empty_when_videos_share_only_a_segment_or_blank_frames(model, tmp_path):
    write_videos(
        tmp_path,
        a=[make_blank_video(9), make_scene(1, 2)],
        b=[make_blank_video(9), make_scene(2, 2)],
        c=make_blank_video(4),
        d=make_blank_video(11),
        e=[make_scene(5, 20), make_scene(6, 3)],
        f=[make_scene(5, 20), make_scene(7, 3)],
        g=[repeat_first_frame(make_scene(20, 1), 90), make_scene(8, 6)],
        h=[repeat_first_frame(make_scene(21, 1), 90), make_scene(8, 6)],
    )
    assert find_groups(tmp_path, model) == {}


def test_duplicates_lists_excerpts_without_merging_groups_of_compilation(model, tmp_path, capsys):
    first = make_scene(1, 12)
    second = make_scene(2, 6)
    write_videos(tmp_path, first=first, second=second, both=[second, first], segment=first[33:87])
    write_videos(tmp_path, crf=25, second_copy=second, trimmed=first[:-12])
    assert find_groups(tmp_path, model) == {
        "both": ["first", "second", "second_copy", "segment", "trimmed"],
        "first": ["segment", "trimmed"],
        "trimmed": ["segment"],
        "second second_copy": [],
    }
    groups = vidjax.duplicates(tmp_path / "index")
    (trimmed_group,) = (group for group in groups if group["videos"] == ["trimmed.mp4"])
    np.testing.assert_allclose(trimmed_group["excerpts"][0]["span"], [3.3, 8.7], atol=0.1)
    assert main(["duplicates", str(tmp_path / "index")]) == 0
    assert "excerpt" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["deleted", "overwritten"])
def test_duplicates_skips_file_when_it_changed_since_indexing(model, tmp_path, change):
    write_videos(tmp_path, best=make_scene(1))
    write_videos(tmp_path, crf=25, worse=make_scene(1))
    assert find_groups(tmp_path, model) == {"best worse": []}
    if change == "deleted":
        (tmp_path / "best.mp4").unlink()
    else:
        write_videos(tmp_path, best=make_scene(2))
    assert vidjax.duplicates(tmp_path / "index") == []


def test_duplicates_groups_identical_files_but_not_symlinks(model, tmp_path):
    write_videos(tmp_path / "real", single=make_scene(1)[:1], moving=make_scene(2))
    shutil.copy(tmp_path / "real" / "single.mp4", tmp_path / "real" / "single (copy).mp4")
    (tmp_path / "a").symlink_to(tmp_path / "real")
    (tmp_path / "b.mp4").symlink_to(tmp_path / "real" / "moving.mp4")
    assert find_groups(tmp_path, model) == {"real/single real/single (copy)": []}


def test_duplicates_skips_file_when_replaced_with_same_size_and_date(model, tmp_path):
    write_videos(tmp_path, a=make_scene(1, 2))
    path = shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    os.link(tmp_path / "a.mp4", tmp_path / "link.mp4")
    set_old_mtime(path)
    assert find_groups(tmp_path, model) == {"a b": []}
    path.write_bytes(path.read_bytes()[::-1])
    set_old_mtime(path)
    assert vidjax.duplicates(tmp_path / "index") == []


def test_duplicates_lists_other_audio_for_review_and_states_ties(model, tmp_path, capsys):
    silent_path = write_videos(tmp_path, silent=make_scene(1, 3)) / "silent.mp4"
    os.utime(silent_path, (0, 0))
    for name, frequency in ("low", 300), ("low_copy", 300), ("other_tone", 2000):
        write_with_tone(silent_path, tmp_path / f"{name}.mkv", frequency)
    set_old_mtime(tmp_path / "low.mkv")
    vidjax.index(tmp_path, tmp_path / "index", model)
    (group,) = vidjax.duplicates(tmp_path / "index", report=tmp_path / "report.html")
    assert group["videos"] == ["low.mkv", "low_copy.mkv", "silent.mp4"]
    assert group["uncertain"] == ["low_copy.mkv"]
    (entry,) = group["review"]
    assert entry["video"] == "other_tone.mkv"
    assert "audio" in entry["reason"]
    page = html.unescape((tmp_path / "report.html").read_text())
    assert f"Review: {entry['reason']}" in page
    assert "Cannot tell whether" in page
    print_duplicates([group])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["first", "copy", "copy", "review"]
    assert ["cannot tell" in line for line in lines[:3]] == [False, True, False]
    assert lines[3].endswith(entry["reason"])


def test_duplicates_groups_arrays(model, tmp_path):
    index = vidjax.Index(tmp_path / "index", model)
    videos = {"a": make_scene(1), "b": make_scene(1) // 2 + 40, "c": make_scene(2, camera=1)}
    index.add(videos, fps=FPS)
    assert [sorted(group["videos"]) for group in index.duplicates()] == [["a", "b"]]


def test_duplicates_is_empty_when_videos_share_only_a_clock_or_inset(model, tmp_path):
    def make_clock_video(hour):
        (background,) = make_scene(0, 0.1, size=(144, 192))
        frames = []
        for frame_index in range(120):
            image = Image.fromarray(background)
            text = f"{hour}:{hour + 20}:{frame_index // FPS:02}"
            ImageDraw.Draw(image).text((4, 4), text, "white", font_size=24)
            frames.append(np.asarray(image))
        return np.array(frames)

    write_videos(tmp_path, **{f"at{hour}": make_clock_video(hour) for hour in (11, 12)})
    for seed in 1, 2:
        slide = repeat_first_frame(make_scene(seed, 0.1), 60)
        write_videos(tmp_path, **{f"talk{seed}": np.dstack([make_scene(5), slide])})
    assert find_groups(tmp_path, model) == {}


def test_duplicates_separates_videos_when_one_second_or_dark_suffix_differs(model, tmp_path):
    original = make_scene(1, 20)
    write_videos(tmp_path, a=original, b=[original[:90], make_scene(2, 1), original[100:]])
    write_videos(tmp_path, short=make_scene(3), long=[make_scene(3), make_scene(4) // 100])
    assert find_groups(tmp_path, model) == {"long": ["short"]}


def test_duplicates_ranks_original_above_small_copies_and_skips_frame_directories(model, tmp_path):
    original = make_scene(1, 6, size=(144, 192))
    small = resize_frames(original, (72, 96))
    bordered = np.pad(small, [(0, 0), (12, 12), (0, 0), (0, 0)], constant_values=255)
    write_videos(tmp_path, z=original, slowed=small[np.arange(120) // 2], white=bordered)
    (tmp_path / "frames").mkdir()
    for frame_index, frame in enumerate(original):
        Image.fromarray(frame).save(tmp_path / "frames" / f"{frame_index}.png")
    (names,) = map(str.split, find_groups(tmp_path, model))
    assert names[0] == "z"
    assert "white" in names
    assert "frames" not in names
