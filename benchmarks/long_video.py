"""Inserts an edited five-second clip into an hour of video, and searches a library for it.

    python -m benchmarks.long_video UCF101 TASK OUTPUT_DIRECTORY

TASK is a directory built by `benchmarks.copy_task`. Its index is copied and extended.
"""

import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import vidjax
from benchmarks.copy_task import apply_filters, compress_clip, read_clip
from data_pipelines.discovery.discover import list_videos
from data_pipelines.synthetic.videos import write_video

_FPS = 25
_INSERTION_SECONDS = 2345


def main(data_path: str, task_directory: str, output_directory: str) -> None:
    """Builds and indexes the long video, and prints the search results."""
    entries = list_videos(os.path.abspath(data_path)).entries
    query_entry = next(
        entry
        for entry in entries
        if entry.split == "train" and len(read_clip(entry.path)) >= 5 * _FPS
    )
    clip = read_clip(query_entry.path)[: 5 * _FPS]
    video_path = Path(output_directory, "hour.mp4")

    def iter_frames() -> Iterator[np.ndarray]:
        other_entries = (
            entry for entry in itertools.cycle(entries) if entry.group != query_entry.group
        )
        background_frames = itertools.chain.from_iterable(
            read_clip(entry.path) for entry in other_entries
        )
        yield from itertools.islice(background_frames, _INSERTION_SECONDS * _FPS + 10)
        yield from compress_clip(apply_filters(clip, "crop=iw*0.85:ih*0.85,hflip"), 30)
        yield from itertools.islice(background_frames, (3595 - _INSERTION_SECONDS) * _FPS)

    index = vidjax.Index(
        shutil.copytree(Path(task_directory, "untrained.idx"), Path(output_directory, "index"))
    )
    write_video(video_path, iter_frames(), _FPS, crf=26)
    print(index.add(video_path))
    print(
        f"The clip is at {_INSERTION_SECONDS + 0.4} to {_INSERTION_SECONDS + 5.4} s.",
        *index.search(clip, 2, fps=_FPS),
        sep="\n",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
