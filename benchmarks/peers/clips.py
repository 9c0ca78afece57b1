"""The conventional clip loader: decodes from the video file, and augments on the CPU.

A decoder accepts sorted frame indices, reads the file once on one thread, and converts only those
frames. It omits indices past the end of the file. If `size` is set, it resizes during conversion.
"""

import functools
import math
import sys
import timeit
from collections.abc import Callable, Sequence

import av
import cv2
import numpy as np

from vidjax.models.backbones.common import KINETICS_PIXEL_STATISTICS

FrameDecoder = Callable[..., Sequence[np.ndarray]]
Size = tuple[int, int] | None
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_NORMALIZATION_MATRIX = np.column_stack(
    [
        np.diag(1 / (255 * KINETICS_PIXEL_STATISTICS.std)),
        -KINETICS_PIXEL_STATISTICS.mean / KINETICS_PIXEL_STATISTICS.std,
    ]
)


def decode_with_pyav(path: str, frame_indices: list[int], size: Size = None) -> list[np.ndarray]:
    """Decodes the selected frames with PyAV."""
    selected_indices = set(frame_indices)
    frames = []
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        pts_per_frame = 1 / (stream.guessed_rate * stream.time_base)
        start_pts = stream.start_time or 0
        container.seek(start_pts + int(frame_indices[0] * pts_per_frame), stream=stream)
        reformatter = av.video.reformatter.VideoReformatter()
        height, width = size or (None, None)
        for frame in container.decode(stream):
            index = round((frame.pts - start_pts) / pts_per_frame)
            if index in selected_indices:
                rgb = reformatter.reformat(frame, width, height, "rgb24", threads=1)
                frames.append(rgb.to_ndarray())
            if index >= frame_indices[-1]:
                break
    return frames


def decode_with_opencv(path: str, frame_indices: list[int], size: Size = None) -> list[np.ndarray]:
    """Decodes the selected frames with OpenCV."""
    selected_indices = set(frame_indices)
    frames = []
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    capture.set(cv2.CAP_PROP_POS_FRAMES, frame_indices[0])
    for index in range(frame_indices[0], frame_indices[-1] + 1):
        if capture.grab() and index in selected_indices:
            bgr = capture.retrieve()[1]
            bgr = cv2.resize(bgr, size[::-1], interpolation=cv2.INTER_AREA) if size else bgr
            frames.append(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))
    capture.release()
    return frames


def decode_with_decord(path: str, frame_indices: list[int], size: Size = None) -> np.ndarray:
    """Decodes the selected frames with decord."""
    import decord

    height, width = size or (-1, -1)
    reader = decord.VideoReader(path, width=width, height=height, num_threads=1)
    return reader.get_batch([index for index in frame_indices if index < len(reader)]).asnumpy()


def decode_with_torchcodec(path: str, frame_indices: list[int], size: Size = None) -> np.ndarray:
    """Decodes the selected frames with torchcodec."""
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    # torchcodec optionally imports torchvision, whose build may not match PyTorch's.
    sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]
    transforms = [Resize(size)] if size else None
    decoder = VideoDecoder(
        path, dimension_order="NHWC", seek_mode="approximate", transforms=transforms
    )
    return decoder.get_frames_at(
        [index for index in frame_indices if index < len(decoder)]
    ).data.numpy()


DECODERS: dict[str, FrameDecoder] = {
    "PyAV": decode_with_pyav,
    "OpenCV": decode_with_opencv,
    "decord": decode_with_decord,
    "torchcodec": decode_with_torchcodec,
}


def find_fastest_decoder(path: str, frame_indices: list[int], size: Size) -> str:
    """Returns the key in `DECODERS` that decodes these frames fastest."""

    def measure_seconds(name: str) -> float:
        decode = functools.partial(DECODERS[name], path, frame_indices, size)
        try:
            return min(timeit.repeat(decode, number=1, repeat=2))
        except Exception as error:  # decord fails on scaling to some sizes.
            print(f"Skipping {name}: {error}", file=sys.stderr)
            return math.inf

    return min(DECODERS, key=measure_seconds)


def decode_peer_clips(
    decode: FrameDecoder, path: str, frame_indices: np.ndarray
) -> list[list[np.ndarray]]:
    """Decodes `frame_indices`, of shape [clips, T]. Indices past the end repeat the last frame."""
    selected_indices, positions = np.unique(frame_indices, return_inverse=True)
    frames = decode(path, selected_indices.tolist())
    return [
        [frames[position] for position in clip]
        for clip in positions.clip(max=len(frames) - 1).tolist()
    ]


def augment_on_cpu(frames: Sequence[np.ndarray], side: int, rng: np.random.Generator) -> np.ndarray:
    """Applies a random resized crop, a flip, and color jitter fused into one matrix transform."""
    size = np.array(frames[0].shape[:2])
    aspect = (4 / 3) ** (rng.uniform(-0.5, 0.5) * np.array([-1, 1]))
    box = np.sqrt(rng.uniform(0.08, 1) * size.prod()) * aspect
    height, width = np.minimum(box, size).astype(int)
    top, left = rng.integers(size - (height, width) + 1)
    crops = (frame[top : top + height, left : left + width] for frame in frames)
    clip = np.concatenate([cv2.resize(crop, (side, side)) for crop in crops])
    if rng.random() < 0.5:
        clip = cv2.flip(clip, 1)
    gain, contrast, saturation = rng.uniform(0.6, 1.4, 3)
    if rng.random() <= 0.2:  # Converts to grayscale.
        saturation = 0.0
    matrix = gain * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS)
    offset = gain * (1 - contrast) * (cv2.mean(clip)[:3] @ _LUMA_WEIGHTS)
    clip = cv2.transform(clip, np.column_stack([matrix, np.full(3, offset)]))
    return cv2.transform(clip.astype(np.float32), _NORMALIZATION_MATRIX).reshape(-1, side, side, 3)
