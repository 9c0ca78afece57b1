"""Adapts a run to shifts outside the twelve corruptions: FFmpeg filters on the test videos.

python -m benchmarks.distribution_shift RUN UCF101 DIRECTORY
"""

import sys
from pathlib import Path

import vidjax
from benchmarks.copy_task import apply_filters, list_split_entries, read_clip, read_frame_rate
from data_pipelines.synthetic.videos import write_video

FILTERS_BY_SHIFT = {
    "night": "colorlevels=romax=0.2:gomax=0.2:bomax=0.3,format=yuv420p,noise=alls=8:allf=t",
    "mosaic": "pixelize=w=7:h=7",
    "outline": "format=gray,edgedetect",
}


def main(run_path: str, data_path: str, output_directory: str) -> None:
    """Writes any missing filtered videos, and prints the adaptation results for each shift."""
    entries = list_split_entries(data_path, "test")
    for shift_name, filters in FILTERS_BY_SHIFT.items():
        shift_directory = Path(output_directory, shift_name)
        for entry in entries:
            path = shift_directory / entry.id
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                frames = apply_filters(read_clip(entry.path), filters)
                write_video(path, frames, read_frame_rate(entry.path))
        results = vidjax.adapt(run_path, shift_directory, out=Path(output_directory, "adapted"))
        print(shift_name, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
