"""Writes source videos with their copies, and with variants whose content differs."""

import io
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import av.filter
import numpy as np
from PIL import Image, ImageDraw

from benchmarks.copy_task import Clip

FPS = 25
FRAME_COUNT = 60
_BRIEF_FRAMES = range(25, 37)


class Encoding(NamedTuple):
    """An FFmpeg filter chain, and the encoder of its output."""

    filters: str = "null"
    codec: str = "libx264"
    quality: int = 23
    suffix: str = "mp4"


def read_frames(file: str | Path | io.BytesIO) -> Clip:
    """Decodes the first `FRAME_COUNT` frames of a video."""
    with av.open(file, "r") as container:
        frames = zip(range(FRAME_COUNT), container.decode(video=0), strict=False)
        return np.array([frame.to_ndarray(format="rgb24") for _, frame in frames])


def encode_frames(frames: Sequence[av.VideoFrame], stem: Path, encoding: Encoding) -> None:
    """Filters and encodes frames as STEM.SUFFIX."""
    pixel_format = "rgb8" if encoding.codec == "gif" else "yuv420p"
    graph = av.filter.Graph()
    first = frames[0]
    graph.link_nodes(
        graph.add_buffer(
            width=first.width, height=first.height, format=first.format, time_base=Fraction(1, FPS)
        ),
        *(graph.add(*description.split("=", 1)) for description in encoding.filters.split(",")),
        graph.add("format", pixel_format),
        graph.add("buffersink"),
    ).configure()
    filtered = []
    for frame_index, frame in enumerate([*frames, None]):
        if frame:
            frame.pts, frame.duration, frame.time_base = frame_index, 1, Fraction(1, FPS)
        graph.vpush(frame)
        try:
            while True:
                filtered.append(graph.vpull())
        except (av.BlockingIOError, av.EOFError):
            pass
    quality = str(encoding.quality)
    options = {
        "libx264": {"crf": quality, "preset": "veryfast"},
        "libvpx-vp9": {"crf": quality, "b": "0", "deadline": "realtime", "cpu-used": "8"},
    }.get(encoding.codec, {"qmin": quality, "qmax": quality})
    with av.open(f"{stem}.{encoding.suffix}", "w") as container:
        stream = container.add_stream(encoding.codec, 1 / filtered[0].time_base, options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.width, stream.codec_context.height = (
            filtered[0].width,
            filtered[0].height,
        )
        stream.codec_context.pix_fmt = pixel_format
        stream.codec_context.thread_count = 1
        for frame in filtered:
            frame.pict_type = av.video.frame.PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def draw_text(
    clip: Clip,
    text: str,
    position: tuple[float, float],
    *,
    size: float = 0.07,
    opacity: float = 1,
    frame_indices: range = range(FRAME_COUNT),
) -> Clip:
    """Draws outlined text, centered at the `position` (x, y). Lengths are fractions of a frame."""
    height, width = clip.shape[1:3]
    overlay = Image.new("RGBA", (width, height))
    ImageDraw.Draw(overlay).text(
        (position[0] * width, position[1] * height),
        text,
        "white",
        anchor="mm",
        font_size=max(size * height, 10),
        stroke_width=1,
        stroke_fill="black",
    )
    colors, alphas = np.split(np.asarray(overlay, np.float32), [3], axis=-1)
    result = clip.copy()
    selected = result[frame_indices.start : frame_indices.stop]
    is_covered = alphas[..., 0] > 0
    pixels = selected[:, is_covered]
    weights = opacity / 255 * alphas[is_covered]
    selected[:, is_covered] = pixels + weights * (colors[is_covered] - pixels)
    return result


def make_lecture(clip: Clip, dose: int, font_size: int) -> Clip:
    """Returns a slide of 640x360 pixels that mentions `dose`, with `clip` as an inset."""
    slide = Image.new("RGB", (640, 360), "white")
    draw = ImageDraw.Draw(slide)
    draw.rectangle((0, 0, 640, 50), "navy")
    draw.text((30, 10), "Dosage", "white", font_size=28)
    text = f"Adults and children over 12\nGive {dose} mg twice a day\nReview after one week"
    draw.multiline_text((30, 90), text, "black", font_size=font_size, spacing=font_size)
    frames = np.repeat(np.asarray(slide)[None], len(clip), axis=0)
    frames[:, 200:350, 430:630] = [Image.fromarray(frame).resize((200, 150)) for frame in clip]
    return frames


def _scale(factor: float) -> str:
    return f"scale=trunc(iw*{factor}/2)*2:trunc(ih*{factor}/2)*2"


COPY_ENCODINGS = {
    "CRF 12": Encoding(quality=12),
    "CRF 18": Encoding(quality=18),
    "CRF 23": Encoding(),
    "CRF 32": Encoding(quality=32),
    "VP9": Encoding(codec="libvpx-vp9", quality=36, suffix="webm"),
    "MPEG-4 q4": Encoding(codec="mpeg4", quality=4, suffix="avi"),
    "MPEG-4 q18": Encoding(codec="mpeg4", quality=18, suffix="avi"),
    "GIF": Encoding(codec="gif", suffix="gif"),
    "noise": Encoding("noise=alls=12:allf=t", quality=20),
    "sharpened": Encoding("unsharp=5:5:1.0", quality=20),
    "blurred": Encoding("gblur=sigma=1"),
    "upscaled": Encoding(_scale(1.5), quality=20),
    "downscaled": Encoding(_scale(0.7), quality=20),
    "15 fps": Encoding("fps=15"),
    "grayscale": Encoding("hue=s=0", quality=18),
}
COPY_EDITS: dict[str, Callable[[Clip], Clip]] = {
    "watermark": lambda clip: draw_text(clip, "a.example", (0.8, 0.9)),
    "translucent watermark": lambda clip: draw_text(
        clip, "SAMPLE", (0.5, 0.5), size=0.16, opacity=0.4
    ),
}
CONTENT_EDITS: dict[str, Callable[[Clip], Clip]] = {
    "subtitle": lambda clip: draw_text(clip, "Not like that", (0.5, 0.88)),
    "brief digit": lambda clip: draw_text(clip, "7", (0.4, 0.4), frame_indices=_BRIEF_FRAMES),
    "one frame": lambda clip: np.concatenate([clip[:30], clip[30:31, ::-1], clip[31:]]),
}


def write_variants(clip: Clip, directory: Path, original_crf: int) -> None:
    """Writes `clip` as original.mp4, and every encoding and edit of that file under its name."""
    directory.mkdir(parents=True)
    write_clip(clip, directory / "original", original_crf)
    with av.open(directory / "original.mp4") as container:
        frames = list(container.decode(video=0))
    for name, encoding in COPY_ENCODINGS.items():
        encode_frames(frames, directory / name, encoding)
    decoded_clip = read_frames(directory / "original.mp4")
    for name, edit in (COPY_EDITS | CONTENT_EDITS).items():
        write_clip(edit(decoded_clip), directory / name)


def write_clip(clip: Clip, stem: Path, crf: int = 23) -> None:
    """Writes RGB frames as STEM.mp4."""
    frames = [av.VideoFrame.from_ndarray(frame, format="rgb24") for frame in clip]
    encode_frames(frames, stem, Encoding(quality=crf))
