"""The twelve corruptions of the ViTTA paper, listed in docs/reference/corruptions.md.

A frame's noise depends only on the seed, the video and the frame index, so every method and every
sampling strategy receives the same corrupted video.
"""

import functools
import io
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_REFERENCE_SHORT_SIDE = 240
"""Lengths in pixels refer to UCF101's frames, and scale with a frame's short side."""
_REFERENCE_BITS_PER_PIXEL = 0.3
"""UCF101's approximate bit rate. A per-file rate would make the severity depend on the encoder."""
_H265_CHUNK_FRAME_COUNT = 100
_H265_MIN_HEIGHT = 32
_H265_MIN_WIDTH = 64
"""x265 writes past the end of a heap buffer on narrower frames."""
_ZOOM_STEP_COUNT = 11
_RAIN_STREAK_PIXELS = 80
_RAIN_AREA_PER_STREAK = 400


class FrameSequence(NamedTuple):
    """Random access to the frames of a video.

    Attributes:
        get_frame: Maps a frame index to a uint8 array of shape [H, W, 3].
        frame_count: The number of frames.
        fps: The frame rate.
    """

    get_frame: Callable[[int], np.ndarray]
    frame_count: int
    fps: float


_FrameCorruption = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


def _add_gaussian_noise(frame: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    return frame + 255 * std * rng.standard_normal(frame.shape, np.float32)


def _add_pepper_noise(frame: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    return frame * (rng.random(frame.shape, np.float32) >= fraction)


def _add_salt_noise(frame: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    return 255 - _add_pepper_noise(255 - frame, fraction, rng)


def _add_shot_noise(frame: np.ndarray, photon_count: float, rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(frame * (photon_count / 255)) * np.float32(255 / photon_count)


def _add_impulse_noise(frame: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    samples = rng.random(frame.shape, np.float32)
    return np.where(samples < fraction, np.uint8(255) * (samples < fraction / 2), frame)


def _apply_zoom_blur(frame: np.ndarray, max_zoom: float, _: np.random.Generator) -> np.ndarray:
    image = Image.fromarray(frame)
    frame_sum = frame.astype(np.float32)
    for zoom in np.linspace(1, max_zoom, _ZOOM_STEP_COUNT):
        margins = np.array(image.size) * (1 - 1 / zoom) / 2
        box = (*margins, *(image.size - margins))
        frame_sum += np.asarray(image.resize(image.size, Image.Resampling.BILINEAR, box))
    return frame_sum / (_ZOOM_STEP_COUNT + 1)


def _apply_defocus_blur(frame: np.ndarray, radius: float, _: np.random.Generator) -> np.ndarray:
    radius *= min(frame.shape[:2]) / _REFERENCE_SHORT_SIDE
    padding = int(radius) + 2
    pad_widths = [(0, 0), (padding, padding), (padding, padding)]
    padded = np.pad(frame.transpose(2, 0, 1), pad_widths, "symmetric")
    kernel_spectrum = _compute_disk_spectrum(radius, padded.shape[1:])
    spectrum = np.fft.rfft2(padded.astype(np.float32)) * kernel_spectrum
    blurred = np.fft.irfft2(spectrum, padded.shape[1:])
    return blurred[:, padding:-padding, padding:-padding].transpose(1, 2, 0)


@functools.lru_cache(8)
def _compute_disk_spectrum(radius: float, shape: tuple[int, int]) -> np.ndarray:
    """Returns the real FFT of a normalized disk kernel with a one-pixel antialiased edge."""
    row_offsets, column_offsets = (np.fft.fftfreq(side, 1 / side) for side in shape)
    disk = (radius + 0.5 - np.hypot(row_offsets[:, None], column_offsets)).clip(0, 1)
    return np.fft.rfft2((disk / disk.sum()).astype(np.float32))


def _compress_jpeg(frame: np.ndarray, quality: float, _: np.random.Generator) -> np.ndarray:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=round(quality))
    return np.asarray(Image.open(buffer))


def _reduce_contrast(frame: np.ndarray, factor: float, _: np.random.Generator) -> np.ndarray:
    mean = frame.reshape(-1, 3).mean(0, np.float32)
    return (frame - mean) * factor + mean


def _add_rain(frame: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
    """Draws streaks. An `amount` of 1 has an 80-pixel streak per 400 pixels, and half contrast."""
    image = Image.fromarray(frame)
    scale = min(frame.shape[:2]) / _REFERENCE_SHORT_SIDE
    length = _RAIN_STREAK_PIXELS * amount * scale
    slant = rng.uniform(-10, 10) * scale
    streak_mask = Image.new("L", image.size)
    draw = ImageDraw.Draw(streak_mask)
    streak_count = round(amount * frame.size / 3 / scale**2 / _RAIN_AREA_PER_STREAK)
    starts = rng.random((streak_count, 2)) * [image.width, image.height + length] - [0, length]
    # A streak is at least one pixel wide, so a small frame lowers its opacity instead.
    opacity = round(255 * min(scale, 1))
    for left, top in starts:
        draw.line([left, top, left + slant, top + length], opacity)
    image.paste((220, 220, 220), mask=streak_mask)
    blurred = image.filter(ImageFilter.BoxBlur(scale))
    return _reduce_contrast(np.asarray(blurred), 1 - amount / 2, rng)


def _apply_motion_blur(
    video: FrameSequence, frame_indices: list[int], radius: float
) -> Iterator[np.ndarray]:
    get_frame = functools.lru_cache(64)(video.get_frame)
    for index in frame_indices:
        window = range(max(index - int(radius), 0), min(index + int(radius), video.frame_count))
        yield sum(map(get_frame, window), np.zeros((), np.uint16)) / np.float32(len(window))


def _compress_h265(
    video: FrameSequence, frame_indices: list[int], bit_rate_divisor: float
) -> Iterator[np.ndarray]:
    """Encodes, independently, each chunk of frames that contains one of `frame_indices`."""
    requested_indices = set(frame_indices)
    for start in sorted({index - index % _H265_CHUNK_FRAME_COUNT for index in frame_indices}):
        stop = min(start + _H265_CHUNK_FRAME_COUNT, video.frame_count)
        frames = map(video.get_frame, range(start, stop))
        converters = _round_trip_h265(frames, video.fps, bit_rate_divisor)
        for index, convert_to_rgb in enumerate(converters, start):
            if index in requested_indices:
                yield convert_to_rgb()


def _round_trip_h265(
    frames: Iterator[np.ndarray], fps: float, bit_rate_divisor: float
) -> Iterator[Callable[[], Any]]:
    """Encodes and decodes `frames`. Yields, per frame, a function that converts it to RGB."""
    encoder = av.CodecContext.create("libx265", "w")
    decoder = av.CodecContext.create("hevc", "r")
    assert isinstance(encoder, av.VideoCodecContext) and isinstance(decoder, av.VideoCodecContext)
    decoder.thread_count = 1
    frame_size: dict[str, int] = {}

    def iter_packets() -> Iterator[av.Packet | None]:
        for index, rgb in enumerate(frames):
            if index == 0:
                height, width = rgb.shape[:2]
                frame_size.update(height=height, width=width)
                encoder.height = max(height + height % 2, _H265_MIN_HEIGHT)
                encoder.width = max(width + width % 2, _H265_MIN_WIDTH)
                encoder.pix_fmt = "yuv420p"
                encoder.framerate = Fraction(fps).limit_denominator(1001)
                encoder.time_base = 1 / encoder.framerate
                bit_rate = _REFERENCE_BITS_PER_PIXEL * rgb.size / 3 * fps / bit_rate_divisor
                kbps = max(round(bit_rate / 1000), 1)
                rate_options = f"bitrate={kbps}:vbv-maxrate={kbps}:vbv-bufsize={kbps}"
                # With a thread pool, x265's rate control is not deterministic.
                runtime_options = "pools=none:frame-threads=1:log-level=none:info=0"
                encoder.options = {
                    "preset": "ultrafast",
                    "x265-params": f"{rate_options}:{runtime_options}",
                }
            frame = av.VideoFrame.from_ndarray(rgb, format="rgb24")
            frame.pts = index
            yield from encoder.encode(frame)
        yield from [*encoder.encode(None), None]

    for packet in iter_packets():
        for frame in decoder.decode(packet):
            yield functools.partial(frame.to_ndarray, format="rgb24", **frame_size)


_FRAME_CORRUPTIONS: dict[str, _FrameCorruption] = {
    "gauss": _add_gaussian_noise,
    "pepper": _add_pepper_noise,
    "salt": _add_salt_noise,
    "shot": _add_shot_noise,
    "zoom": _apply_zoom_blur,
    "impulse": _add_impulse_noise,
    "defocus": _apply_defocus_blur,
    "jpeg": _compress_jpeg,
    "contrast": _reduce_contrast,
    "rain": _add_rain,
}
_TEMPORAL_CORRUPTIONS: dict[
    str, Callable[[FrameSequence, list[int], float], Iterator[np.ndarray]]
] = {"motion": _apply_motion_blur, "h265_abr": _compress_h265}
CORRUPTION_STRENGTHS = {
    "gauss": (0.08, 0.12, 0.18, 0.26, 0.38),
    "pepper": (0.1, 0.2, 0.3, 0.4, 0.5),
    "salt": (0.1, 0.2, 0.3, 0.4, 0.5),
    "shot": (250, 100, 50, 30, 15),
    "zoom": (1.1, 1.15, 1.2, 1.25, 1.3),
    "impulse": (0.03, 0.06, 0.09, 0.17, 0.27),
    "defocus": (3, 4, 6, 8, 10),
    "motion": (3, 5, 7, 9, 11),
    "jpeg": (25, 18, 15, 10, 7),
    "contrast": (0.5, 0.4, 0.3, 0.2, 0.1),
    "rain": (0.4, 0.55, 0.7, 0.85, 1.0),
    "h265_abr": (2, 4, 8, 16, 32),
}
"""Each corruption's parameter at severities 1 to 5. The keys are in the paper's order."""


def corrupt_frames(
    video: FrameSequence, frame_indices: list[int], name: str, severity: int, seed: list[int]
) -> Iterator[np.ndarray]:
    """Returns an iterator over corrupted uint8 frames of shape [H, W, 3].

    Args:
        video: The clean frames.
        frame_indices: The frames to return, in increasing order.
        name: A key of `CORRUPTION_STRENGTHS`, or "none".
        severity: From 1 to 5.
        seed: Seeds each frame's noise, together with the frame's index.
    """
    if name == "none":
        return map(video.get_frame, frame_indices)
    strength = CORRUPTION_STRENGTHS[name][severity - 1]
    if name in _TEMPORAL_CORRUPTIONS:
        frames = _TEMPORAL_CORRUPTIONS[name](video, frame_indices, strength)
    else:
        corrupt_frame = _FRAME_CORRUPTIONS[name]
        frames = (
            corrupt_frame(video.get_frame(index), strength, np.random.default_rng([*seed, index]))
            for index in frame_indices
        )
    return (x if x.dtype == np.uint8 else (x + 0.5).clip(0, 255).astype(np.uint8) for x in frames)
