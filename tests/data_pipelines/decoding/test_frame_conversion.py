"""Tests that frames are converted as a video player displays them."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from data_pipelines.datasets.dataset import open_dataset
from tests.helpers.videos import DecodedVideo, encode_video, make_indexed_frame, write_indexed_video

# The red and blue luma weights of each color matrix.
BT601 = (0.299, 0.114)
BT709 = (0.2126, 0.0722)
BT2020 = (0.2627, 0.0593)
LIMITED_RANGE = 1
FULL_RANGE = 2
ORANGE = np.array([220, 90, 30])
LOSSLESS_OPTIONS = {"qp": "0", "preset": "ultrafast"}
DISPLAY_MATRICES = [m for x in (1, -1) for y in (1, -1) for m in [(x, 0, 0, y), (0, x, y, 0)]]


def make_solid_frame(rgb, matrix, color_range=LIMITED_RANGE, size=(48, 64), bit_depth=8):
    """Returns a Y'CbCr frame of one color, from RGB in [0, 1] by the standard formulas."""
    red_weight, blue_weight = matrix
    r, g, b = rgb
    luma = red_weight * r + (1 - red_weight - blue_weight) * g + blue_weight * b
    chroma = np.array([(b - luma) / (2 - 2 * blue_weight), (r - luma) / (2 - 2 * red_weight)])
    black, luma_range, chroma_range = (
        (16, 219, 224) if color_range == LIMITED_RANGE else (0, 255, 255)
    )
    values = np.array([black + luma_range * luma, *(128 + chroma_range * chroma)])
    frame = av.VideoFrame(size[1], size[0], "yuv420p" if bit_depth == 8 else "yuv420p10le")
    for plane, value in zip(frame.planes, (values * 2 ** (bit_depth - 8)).round(), strict=True):
        sample_bytes = 1 if bit_depth == 8 else 2
        plane.update(np.full(plane.buffer_size // sample_bytes, value, f"<u{sample_bytes}"))
    return frame


def compute_mean_color(image):
    return image.mean((0, 1))


@pytest.mark.parametrize("matrix", DISPLAY_MATRICES, ids=str)
def test_display_matrix_maps_pixels_according_to_mp4_standard(tmp_path, matrix):
    a, b, c, d = matrix
    stored_image = make_indexed_frame(0b0001_0011_0111)
    fixed_point = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]
    path = encode_video(
        tmp_path / "a.mp4",
        [stored_image],
        setup=lambda stream: stream.set_display_matrix(fixed_point),
    )

    y, x = np.indices(stored_image.shape[:2])
    new_x, new_y = a * x + c * y, b * x + d * y
    expected = np.zeros((np.ptp(new_y) + 1, np.ptp(new_x) + 1, 3))
    expected[new_y - new_y.min(), new_x - new_x.min()] = stored_image

    decoded = DecodedVideo(path)
    assert decoded.size == expected.shape[:2]
    np.testing.assert_allclose(decoded.frames[0], expected, atol=40)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_metadata_matches_pillow_rotation(tmp_path, degrees):
    stored_image = make_indexed_frame(0b0001_0011_0111)
    path = encode_video(
        tmp_path / "a.mov",
        [stored_image],
        setup=lambda stream: stream.set_display_rotation(degrees),
    )
    expected = Image.fromarray(stored_image).rotate(degrees, expand=True)
    np.testing.assert_allclose(DecodedVideo(path).frames[0], expected, atol=40)


@pytest.mark.parametrize(
    ("pixel_aspect_ratio", "degrees", "size"),
    [(Fraction(3, 2), 0, (48, 96)), (Fraction(1, 2), 0, (48, 32)), (Fraction(3, 2), 90, (96, 48))],
)
def test_converter_outputs_square_pixels(tmp_path, pixel_aspect_ratio, degrees, size):
    path = write_indexed_video(
        tmp_path / "a.mp4",
        sample_aspect_ratio=pixel_aspect_ratio,
        setup=lambda stream: stream.set_display_rotation(degrees),
    )
    decoded = DecodedVideo(path)
    assert decoded.size == decoded.frames[0].shape[:2] == size


def test_converter_downscales_to_short_side_and_never_upscales(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4")
    assert DecodedVideo(path, short_side=24).frames[0].shape == (24, 32, 3)
    assert DecodedVideo(path, short_side=24).size == (48, 64)
    assert DecodedVideo(path, short_side=96).frames[0].shape == (48, 64, 3)


@pytest.mark.parametrize("color_range", [LIMITED_RANGE, FULL_RANGE])
@pytest.mark.parametrize(("matrix", "tag"), [(BT601, 6), (BT709, 1)])
@pytest.mark.parametrize(
    ("codec", "options"),
    [("libx264", LOSSLESS_OPTIONS), ("libx264", {"flags": "+ildct+ilme"}), ("ffv1", {})],
    ids=["h264", "interlaced", "ffv1"],
)
def test_clips_respect_colorspace_and_range_tags(
    tmp_path, matrix, tag, color_range, codec, options
):
    frames = [make_solid_frame(ORANGE / 255, matrix, color_range) for _ in range(3)]
    path = tmp_path / "a.mkv"
    encode_video(
        path, frames, codec=codec, options=options, colorspace=tag, color_range=color_range
    )
    clips = open_dataset(path, 32).train.clips(0, np.array([[0, 1, 2]]))
    np.testing.assert_allclose(clips["frames"].mean((0, 1, 2, 3)), ORANGE, atol=4)


@pytest.mark.parametrize(
    ("size", "matrix"), [((480, 640), BT601), ((720, 1280), BT709), ((1280, 720), BT709)]
)
def test_converter_infers_color_matrix_from_size_when_untagged(tmp_path, size, matrix):
    frame = make_solid_frame(ORANGE / 255, matrix, size=size)
    path = encode_video(tmp_path / "a.mp4", [frame], options=LOSSLESS_OPTIONS)
    np.testing.assert_allclose(compute_mean_color(DecodedVideo(path, 32).frames[0]), ORANGE, atol=3)


def encode_pq(linear_light):
    """Applies SMPTE ST 2084, with diffuse white at 203 nits."""
    power = (linear_light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


def encode_hlg(linear_light):
    """Applies ARIB STD-B67, with diffuse white at 75% of the signal."""
    scene = linear_light * 0.265
    curve = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), curve)


@pytest.mark.parametrize(("transfer", "tag"), [(encode_pq, 16), (encode_hlg, 18)])
def test_converter_maps_hdr_close_to_sdr_color(tmp_path, transfer, tag):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    signal = transfer(to_bt2020 @ (ORANGE / 255) ** 2.4)
    path = encode_video(
        tmp_path / "a.mp4",
        [make_solid_frame(signal, BT2020, bit_depth=10)],
        options=LOSSLESS_OPTIONS,
        pix_fmt="yuv420p10le",
        colorspace=9,
        color_primaries=9,
        color_trc=tag,
        color_range=LIMITED_RANGE,
    )
    assert np.abs(signal * 255 - ORANGE).max() > 40  # The error if the tags were ignored.
    np.testing.assert_allclose(compute_mean_color(DecodedVideo(path).frames[0]), ORANGE, atol=25)


def test_deinterlacing_removes_combing_and_preserves_frame_times(tmp_path):
    frames = np.zeros((6, 48, 128, 3), np.uint8)
    for field in range(12):
        frames[field // 2, field % 2 :: 2, 8 * field : 8 * field + 16] = 255
    options = {"flags": "+ildct+ilme", "crf": "5", "x264-params": "tff=1"}
    decoded = DecodedVideo(encode_video(tmp_path / "a.mp4", frames, options=options))

    def measure_combing(images):
        return np.abs(np.diff(np.array(images, float), axis=1)).mean()

    assert measure_combing(decoded.frames) < measure_combing(frames) / 5
    np.testing.assert_allclose(decoded.times, np.arange(6) / 25, atol=1e-6)


def test_converter_applies_rotation_when_frames_are_interlaced(tmp_path):
    path = write_indexed_video(
        tmp_path / "a.mp4",
        options={"flags": "+ildct+ilme"},
        setup=lambda stream: stream.set_display_rotation(90),
    )
    assert DecodedVideo(path).frames[0].shape == (64, 48, 3)
