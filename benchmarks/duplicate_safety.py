"""Measures how often `duplicates` ranks the original first, and which files it would delete.

    python -m benchmarks.duplicate_safety OUTPUT_DIRECTORY CLIP...

It compares each edit of `duplicate_edits` directly with its original, so it needs no index. A clip
written as lecture:CLIP becomes the inset of a lecture, which has a variant with one other digit.
"""

import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.duplicate_edits import (
    FPS,
    make_lecture,
    read_frames,
    write_clip,
    write_variants,
)
from data_pipelines.metadata import Entry
from vidjax.visil.deduplication.file_pair import FilePair
from vidjax.visil.deduplication.frame_matching import FrameMapping
from vidjax.visil.deduplication.video_file import VideoFile

_ORIGINAL_CRFS = 20, 16, 23
_LECTURE_FONT_SIZE = 16
_LECTURE_PREFIX = "lecture:"


def compare_variants(directory: Path, counts: defaultdict[str, Counter[str]]) -> None:
    """Adds the outcome for each file in `directory` to `counts[edit_name]`."""
    duration_seconds = len(read_frames(directory / "original.mp4")) / FPS
    files = {
        path.stem: VideoFile(Entry(path.stem, str(path)), duration_seconds)
        for path in sorted(directory.iterdir())
    }
    original = files.pop("original")
    start_seconds = time.process_time()
    for name, file in files.items():
        pair = FilePair(original, file, FrameMapping())
        preference = pair.compare_quality(original)
        order = "original first" if preference.margin > 0 else "original not first"
        counts[name][order if preference.is_certain else f"{order}, uncertain"] += 1
        counts[name]["review" if pair.find_loss(file) else "delete"] += 1
    print(f"{directory.name}: {(time.process_time() - start_seconds) / len(files):.2f} s per pair")


def main(output_directory: str, *clip_paths: str) -> None:
    counts = defaultdict[str, Counter[str]](Counter)
    for clip_index, argument in enumerate(clip_paths):
        clip_path = argument.removeprefix(_LECTURE_PREFIX)
        directory = Path(output_directory, str(clip_index))
        if not directory.exists():
            clip = read_frames(clip_path)
            crf = _ORIGINAL_CRFS[clip_index % len(_ORIGINAL_CRFS)]
            if clip_path == argument:
                write_variants(clip, directory, crf)
            else:
                write_variants(make_lecture(clip, 50, _LECTURE_FONT_SIZE), directory, crf)
                write_clip(make_lecture(clip, 80, _LECTURE_FONT_SIZE), directory / "other digit")
        compare_variants(directory, counts)
    for name, outcomes in counts.items():
        print(f"{name:<24}{dict(sorted(outcomes.items()))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
