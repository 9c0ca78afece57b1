"""Tests which of two duplicate files is better, and whether deleting one loses content."""

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.duplicate_edits import (
    COPY_ENCODINGS,
    FPS,
    Encoding,
    draw_text,
    encode_frames,
    read_frames,
    write_clip,
)
from data_pipelines.metadata import Entry
from tests.helpers.visil import make_scene
from vidjax.visil.deduplication.file_pair import FilePair
from vidjax.visil.deduplication.frame_matching import FrameMapping
from vidjax.visil.deduplication.video_file import VideoFile

FRAME_COUNT = 24
HEIGHT, WIDTH = 96, 128


def open_file(path, frame_count=FRAME_COUNT):
    return VideoFile(Entry(path.name, str(path)), frame_count / FPS)


def write_file(clip, stem, crf=20):
    write_clip(np.ascontiguousarray(clip), stem, crf)
    return open_file(stem.with_suffix(".mp4"), len(clip))


def make_slide_video(text, frame_indices=slice(None)):
    """Returns a slide with a moving inset. `text` is on the frames at `frame_indices`."""
    slide = Image.new("RGB", (192, 108), "white")
    ImageDraw.Draw(slide).text((8, 4), "Dosage", "navy", font_size=16)
    frames = np.repeat(np.asarray(slide)[None], FRAME_COUNT, axis=0)
    ImageDraw.Draw(slide).text((8, 40), text, "black", font_size=12)
    frames[frame_indices] = slide
    frames[:, -36:, -48:] = make_scene(1, FRAME_COUNT / 10, size=(36, 48))
    return frames


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A pan over a colored texture whose spectrum decays as a photograph's does."""
    rng = np.random.default_rng(0)
    size = 2 * WIDTH
    frequencies = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)) + 0.02
    noise = rng.normal(size=(3, size, size)) + 2 * rng.normal(size=(size, size))
    texture = np.fft.irfft2(np.fft.rfft2(noise) / frequencies**1.6).transpose(1, 2, 0)
    texture = (128 + 35 * (texture - texture.mean()) / texture.std()).clip(0, 255).astype(np.uint8)
    clip = np.array([texture[i : i + HEIGHT, 2 * i : 2 * i + WIDTH] for i in range(FRAME_COUNT)])
    return write_file(clip, tmp_path_factory.mktemp("source") / "original", crf=16)


@pytest.fixture(scope="module")
def clip(original):
    return read_frames(original.entry.path)


@pytest.mark.parametrize(
    "name", ["CRF 32", "MPEG-4 q18", "GIF", "noise", "sharpened", "upscaled", "downscaled"]
)
def test_original_is_better_and_copy_loses_nothing_when_transcoded(original, tmp_path, name):
    with av.open(original.entry.path) as container:
        encode_frames(list(container.decode(video=0)), tmp_path / "copy", COPY_ENCODINGS[name])
    copy = open_file(next(tmp_path.iterdir()))
    pair = FilePair(copy, original, FrameMapping())
    assert pair.compare_quality(original).margin > 0 > pair.compare_quality(copy).margin
    assert pair.compare_quality(original).is_certain
    assert pair.find_loss(copy) is None


def test_compare_quality_is_uncertain_when_frames_are_equal(clip, tmp_path):
    first, second = (write_file(clip, tmp_path / name) for name in "ab")
    assert FilePair(first, second, FrameMapping()).compare_quality(first) == (0, False)


def test_watermarked_copy_is_worse_and_loses_nothing(original, clip, tmp_path):
    copy = write_file(draw_text(clip, "a.example", (0.25, 0.9)), tmp_path / "copy", crf=10)
    pair = FilePair(original, copy, FrameMapping())
    assert pair.compare_quality(original).margin > 0
    assert pair.find_loss(copy) is None
    assert "picture differs" in pair.find_loss(original)


def test_find_loss_reports_picture_when_corner_label_has_extra_digit(clip, tmp_path):
    labeled = draw_text(clip, "Part 1", (0.2, 0.88), size=0.14)
    kept = write_file(labeled, tmp_path / "kept")
    other = write_file(draw_text(labeled, "1", (0.36, 0.88), size=0.14), tmp_path / "other")
    assert "picture differs" in FilePair(kept, other, FrameMapping()).find_loss(other)


def test_find_loss_reports_picture_when_slide_has_extra_corner_text(tmp_path):
    slides = make_slide_video("Give 50 mg")
    kept = write_file(slides, tmp_path / "kept")
    other = write_file(draw_text(slides, "Exam Friday", (0.2, 0.9)), tmp_path / "other")
    pair = FilePair(kept, other, FrameMapping())
    assert pair.compare_quality(kept).margin > 0
    assert "picture differs" in pair.find_loss(other)


def test_find_loss_is_none_when_watermark_is_on_wide_black_border(clip, tmp_path):
    bordered = np.pad(clip, [(0, 0), (0, 0), (64, 64), (0, 0)])
    kept = write_file(bordered, tmp_path / "kept")
    copy = write_file(draw_text(bordered, "a.example", (0.12, 0.9)), tmp_path / "copy")
    assert FilePair(kept, copy, FrameMapping()).find_loss(copy) is None


def test_compare_quality_is_uncertain_when_gif_is_source(clip, tmp_path):
    frames = [av.VideoFrame.from_ndarray(frame, format="rgb24") for frame in clip]
    encode_frames(frames, tmp_path / "source", COPY_ENCODINGS["GIF"])
    gif = open_file(tmp_path / "source.gif")
    copy = write_file(read_frames(gif.entry.path), tmp_path / "copy", crf=23)
    assert not FilePair(gif, copy, FrameMapping()).compare_quality(copy).is_certain


@pytest.mark.parametrize("crf", [35, 40])
def test_original_is_better_when_copy_of_graphics_is_heavily_compressed(tmp_path, crf):
    with av.open("testsrc2=s=320x240:r=25:d=0.96", format="lavfi") as container:
        encode_frames(list(container.decode(video=0)), tmp_path / "original", Encoding(quality=16))
    original = open_file(tmp_path / "original.mp4")
    copy = write_file(read_frames(original.entry.path), tmp_path / "copy", crf)
    assert FilePair(original, copy, FrameMapping()).compare_quality(original).margin > 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda clip: draw_text(clip, "Not like that", (0.5, 0.9)),
        lambda clip: draw_text(clip, "7", (0.1, 0.1), size=0.15, frame_indices=range(10, 16)),
        lambda clip: np.concatenate([clip[:11], clip[11:12, ::-1], clip[12:]]),
        lambda clip: np.concatenate([clip[:-3], clip[-3:, :, ::-1]]),
    ],
    ids=["subtitle", "brief digit", "one frame", "ending"],
)
def test_find_loss_reports_picture_when_content_differs(original, clip, tmp_path, edit):
    other = write_file(edit(clip), tmp_path / "other")
    assert "picture differs" in FilePair(original, other, FrameMapping()).find_loss(other)


@pytest.mark.parametrize(
    ("text", "frame_indices", "is_loss"),
    [
        ("Give 50 mg", slice(None), False),
        ("Give 60 mg", slice(None), True),
        ("Give 50 mg daily", slice(None), True),
        ("Give 80 mg", slice(8, 14), True),
    ],
)
def test_find_loss_depends_on_slide_text(tmp_path, text, frame_indices, is_loss):
    kept = write_file(make_slide_video("Give 50 mg", frame_indices), tmp_path / "kept")
    other = write_file(make_slide_video(text, frame_indices), tmp_path / "other", crf=26)
    assert bool(FilePair(kept, other, FrameMapping()).find_loss(other)) == is_loss


@pytest.mark.parametrize(
    ("edit", "mapping", "expected_reason"),
    [
        (lambda clip: clip[..., [1, 1, 1]], FrameMapping(), "has color"),
        (lambda clip: clip[:, :, 8:-8], FrameMapping(scales=(1, 1.12)), "margins"),
        (lambda clip: clip[:-8], FrameMapping(), "0.3 s"),
    ],
    ids=["grayscale", "cropped", "trimmed"],
)
def test_complete_file_is_better_and_not_deletable_when_other_lacks_content(
    clip, tmp_path, edit, mapping, expected_reason
):
    complete = write_file(clip, tmp_path / "complete", crf=14)
    partial = write_file(edit(clip), tmp_path / "partial", crf=14)
    pair = FilePair(complete, partial, mapping)
    assert expected_reason in pair.find_loss(complete)
    assert pair.compare_quality(complete).margin > 0


def test_frame_mapping_invert_exchanges_source_and_target():
    mapping = FrameMapping(offset_seconds=1, rate=2, scales=(2, -1), shifts=(0.25, 0))
    assert mapping.invert() == FrameMapping(-0.5, 0.5, (0.5, -1), (-0.125, 0))
    np.testing.assert_allclose(mapping.get_overlap(), [[-0.375, -0.5], [0.125, 0.5]])
