"""Measures a classifier's accuracy with the subject at several positions of a wide or tall frame.

    python -m benchmarks.frame_coverage RUN DATA

The subject is the central square of a held-out video, on a static background. Each layout is
classified from the whole frame, and from the center crop.
"""

import argparse
from typing import NamedTuple

import numpy as np

import vidjax
from data_pipelines.datasets.video_source import VideoSource


class _Layout(NamedTuple):
    """`position` is 0 at the left or top edge, and 1 at the opposite edge."""

    aspect_ratio: float
    position: float
    background: str
    is_portrait: bool = False


_LAYOUTS = {
    "3:1, center, gray": _Layout(3, 1 / 2, "gray"),
    "3:1, left, gray": _Layout(3, 0, "gray"),
    "3:1, between two crops, textured": _Layout(3, 3 / 4, "textured"),
    "16:9, right, textured": _Layout(16 / 9, 1, "textured"),
    "9:16, top, black": _Layout(16 / 9, 0, "black", is_portrait=True),
    "9:16, between two crops, gray": _Layout(16 / 9, 3 / 8, "gray", is_portrait=True),
    "5:1, right, textured": _Layout(5, 1, "textured"),
}
_GRAY_LEVELS = {"black": 0, "gray": 128}


def main() -> None:
    """Prints a row of top-1 accuracies per layout."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--clips", type=int, default=4, help="the number of clips per video")
    parser.add_argument("--stride", type=int, default=3, help="use every Nth held-out video")
    arguments = parser.parse_args()
    model = vidjax.load(arguments.run)
    assert isinstance(model, vidjax.Model)
    assert model.spec.input
    model.clip_count = arguments.clips
    source = vidjax.open_dataset(arguments.data, model.spec.input.short_side).eval
    assert isinstance(source, VideoSource)

    indices = range(0, len(source), arguments.stride)
    subjects = [
        source.clips(index, np.arange(source[index].frame_count)[None])["frames"][0]
        for index in indices
    ]
    print("| Frame, position, background | Whole frame | Center crop |\n|---|---|---|")
    for name, layout in _LAYOUTS.items():
        correct_counts = np.zeros(2)
        for position, (index, subject) in enumerate(zip(indices, subjects, strict=True)):
            # The texture is the first frame of another video.
            frames = _compose_frames(subject, subjects[position - len(subjects) // 2][0], layout)
            for column, crop_count in enumerate((None, 1)):
                model.crop_count = crop_count
                (prediction,) = model.predict(frames, fps=source[index].fps, top=1)
                correct_counts[column] += prediction["labels"][0]["label"] in source[index].labels
        whole_frame, center_crop = correct_counts / len(subjects)
        print(f"| {name} | {whole_frame:.2f} | {center_crop:.2f} |", flush=True)


def _compose_frames(subject: np.ndarray, texture: np.ndarray, layout: _Layout) -> np.ndarray:
    """Places frames of shape [T, S, S, 3] on a background. `texture` has shape [S, S, 3]."""
    if layout.is_portrait:
        landscape = layout._replace(is_portrait=False)
        frames = _compose_frames(subject.swapaxes(1, 2), texture.swapaxes(0, 1), landscape)
        return np.ascontiguousarray(frames.swapaxes(1, 2))
    side = subject.shape[1]
    width = round(side * layout.aspect_ratio)
    background = texture[:, np.arange(width) % side]
    if layout.background in _GRAY_LEVELS:
        background = np.full_like(background, _GRAY_LEVELS[layout.background])
    frames = np.repeat(background[None], len(subject), 0)
    left = round((width - side) * layout.position)
    frames[:, :, left : left + side] = subject
    return frames


if __name__ == "__main__":
    main()
