"""Measures the recall and the false positives of `duplicates` on edited copies of UCF101 clips.

    python -m benchmarks.duplicates UCF101 OUTPUT_DIRECTORY [SPLIT]

Clips of one source video are hard negatives: they share a camera, and most repeat an exercise.
"""

import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import vidjax
from benchmarks.copy_task import (
    EDITS,
    Edit,
    apply_filters,
    list_split_entries,
    read_clip,
    read_frame_rate,
    select_clip_per_source,
)
from data_pipelines.synthetic.videos import write_video

_TARGET_FRAME_RATES = 15, 24
_COPY_CRF = 23
_EDITS: dict[str, Edit] = {
    "re-encoded": lambda clip, _: clip,
    "halved": lambda clip, _: apply_filters(clip, "scale=86:64"),
    "logo": lambda clip, _: apply_filters(clip, "drawbox=4:4:40:16:white:fill"),
    **EDITS,
    "excerpt": lambda clip, _: clip[len(clip) // 5 : len(clip) * 4 // 5],
}


def convert_frame_rate(clip: np.ndarray, source_fps: float, target_fps: int) -> np.ndarray:
    """Drops or repeats frames, and keeps the speed."""
    positions = np.arange(0.5, len(clip) * target_fps / source_fps)
    return clip[(positions * source_fps / target_fps).astype(int)]


def write_copies(clip_paths: list[str], directory: Path) -> None:
    """Writes each edit of each clip as CLIP+EDIT.mp4."""
    for path, distractor_path in zip(clip_paths, clip_paths[1:] + clip_paths[:1], strict=True):
        fps = read_frame_rate(path)
        stem = Path(path).stem
        for edit_name, edit in _EDITS.items():
            copy = edit(read_clip(path), read_clip(distractor_path))
            write_video(directory / f"{stem}+{edit_name}.mp4", copy, fps, crf=_COPY_CRF)
        for target_fps in _TARGET_FRAME_RATES:
            copy = convert_frame_rate(read_clip(path), float(fps), target_fps)
            write_video(directory / f"{stem}+{target_fps} fps.mp4", copy, target_fps, crf=_COPY_CRF)


def main(data_path: str, output_directory: str, split: str = "test") -> None:
    video_directory = Path(output_directory, "videos")
    clip_paths = select_clip_per_source(data_path, split)[::3]
    if not video_directory.exists():
        video_directory.mkdir(parents=True)
        for entry in list_split_entries(data_path, split):
            shutil.copy(entry.path, video_directory)
        write_copies(clip_paths, video_directory)
    index = vidjax.Index(Path(output_directory, "index"))
    print(index.add(video_directory))

    detection_counts = Counter[str]()
    false_positives = set()
    for group in index.duplicates():
        excerpts = [excerpt["video"] for excerpt in group["excerpts"]]
        first_name = group["videos"][0]
        group_stem = first_name.removesuffix(".mp4").partition("+")[0]
        has_original = f"{group_stem}.mp4" in group["videos"]
        if "+" in first_name and has_original:
            detection_counts["copy ranked above original"] += 1
        review = [entry["video"] for entry in group["review"]]
        for name in group["videos"] + review + excerpts:
            stem, _, edit_name = name.removesuffix(".mp4").partition("+")
            role = "an excerpt" if name in excerpts else "a copy"
            if name in review:
                detection_counts["listed for review"] += 1
            if stem != group_stem:
                false_positives.add(f"{name}, as {role} of {first_name}")
            elif edit_name and has_original:
                detection_counts[f"{edit_name}, as {role}"] += 1
    for name, count in sorted(detection_counts.items()):
        print(f"{name:<28}{count} of {len(clip_paths)}")
    print(f"{len(false_positives)} false positives:", *sorted(false_positives), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
