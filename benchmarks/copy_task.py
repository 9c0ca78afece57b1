"""Builds a copy detection task from UCF101: clips edited by FFmpeg, between distractor clips.

python -m benchmarks.copy_task UCF101 OUTPUT_DIRECTORY [SPLIT]
"""

import io
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path

import av
import av.filter
import numpy as np

from data_pipelines.discovery.discover import list_videos
from data_pipelines.metadata import Entry
from data_pipelines.synthetic.videos import write_video

_FPS = 25
_HEIGHT = 128
_WIDTH = 170
_QUERY_FRACTION = 0.58
_MAX_QUERY_SECONDS = 8

Clip = np.ndarray
"""uint8 frames of shape [T, H, W, 3]."""
Edit = Callable[[Clip, Clip], Clip]
"""Maps a clip and a distractor clip to a copy of the first."""


def apply_filters(clip: Clip, filter_chain: str) -> Clip:
    """Applies an FFmpeg filter chain, and restores the clip's size and frame rate."""
    height, width = clip.shape[1:3]
    graph = av.filter.Graph()
    filters = [*filter_chain.split(","), f"fps={_FPS}", f"scale={width}:{height}", "format=rgb24"]
    graph.link_nodes(
        graph.add_buffer(width=width, height=height, format="rgb24", time_base=Fraction(1, _FPS)),
        *(graph.add(*description.split("=", 1)) for description in filters),
        graph.add("buffersink"),
    ).configure()
    frames = []
    for frame_index, rgb in enumerate([*clip, None]):
        frame = None if rgb is None else av.VideoFrame.from_ndarray(rgb, format="rgb24")
        if frame:
            frame.pts = frame_index
        graph.vpush(frame)
        try:
            while True:
                frames.append(graph.vpull().to_ndarray())
        except (av.BlockingIOError, av.EOFError):
            pass
    return np.array(frames)


def compress_clip(clip: Clip, crf: int) -> Clip:
    """Encodes and decodes a clip at a constant rate factor."""
    buffer = io.BytesIO()
    write_video(buffer, clip, _FPS, crf)
    return read_clip(io.BytesIO(buffer.getvalue()))


def add_inset(inset: Clip, background: Clip, *, scale: float, position: float) -> Clip:
    """Pastes a scaled clip at a `position` from 0 (top left) to 1 (bottom right)."""
    height = round(_HEIGHT * scale)
    width = round(_WIDTH * scale)
    scaled = apply_filters(inset, f"scale={width}:{height},pad={_WIDTH}:{_HEIGHT}:0:0")
    top = round((_HEIGHT - height) * position)
    left = round((_WIDTH - width) * position)
    result = np.resize(background, scaled.shape)
    result[:, top : top + height, left : left + width] = scaled[:, :height, :width]
    return result


def add_overlay(clip: Clip, distractor: Clip) -> Clip:
    """Adds a caption bar, and the distractor in a corner."""
    captioned = apply_filters(clip, "drawbox=0:ih*0.78:iw:ih*0.14:red@0.8:fill")
    return add_inset(np.resize(distractor, clip.shape), captioned, scale=0.35, position=0.1)


def blend_clips(clip: Clip, distractor: Clip) -> Clip:
    """Superimposes the clip faintly on the distractor."""
    return (0.35 * clip + 0.65 * np.resize(distractor, clip.shape)).astype("u1")


def _make_filter_edit(filter_chain: str) -> Edit:
    return lambda clip, _: apply_filters(clip, filter_chain)


EDITS: dict[str, Edit] = {
    "crop": _make_filter_edit("crop=iw*0.75:ih*0.75:iw*0.1:ih*0.15"),
    "flip": _make_filter_edit("hflip"),
    "borders": _make_filter_edit("pad=iw*1.35:ih*1.35:(ow-iw)/2:(oh-ih)/2"),
    "overlay": add_overlay,
    "speed": _make_filter_edit("setpts=PTS/1.5"),
    "blur": _make_filter_edit("gblur=sigma=1.5"),
    "compression": lambda clip, _: compress_clip(clip, crf=38),
}
HARD_EDITS: dict[str, Edit] = {
    "inset": lambda clip, distractor: add_inset(clip, distractor, scale=0.36, position=0.75),
    "blend": blend_clips,
    "noise": _make_filter_edit("format=yuv444p,noise=alls=100:allf=t,gblur=sigma=2"),
    "mosaic": _make_filter_edit("pixelize=w=9:h=9"),
    "camcorder": lambda clip, _: compress_clip(
        apply_filters(clip, "lenscorrection=k1=0.5,vignette=1,gblur=sigma=2.5"), crf=42
    ),
    "outline": _make_filter_edit("format=gray,edgedetect,negate"),
}
"""Edits that the `visil` recipe does not train on."""


def read_clip(file: str | io.BytesIO) -> Clip:
    """Decodes a video at the task's frame size."""
    with av.open(file, "r") as container:
        frames = container.decode(video=0)
        return np.array(
            [frame.to_ndarray(format="rgb24", height=_HEIGHT, width=_WIDTH) for frame in frames]
        )


def build_task(
    clip_paths: Sequence[str], output_directory: Path, edits: dict[str, Edit], seed: int = 0
) -> None:
    """Writes queries/, library/ and truth.json. The clips must be of different source videos."""
    rng = np.random.default_rng(seed)
    shuffled_paths = [clip_paths[index] for index in rng.permutation(len(clip_paths))]
    query_count = round(_QUERY_FRACTION * len(shuffled_paths))
    distractors = [read_clip(path) for path in shuffled_paths[query_count:]]

    def sample_distractor() -> Clip:
        return distractors[rng.integers(len(distractors))][: rng.integers(2 * _FPS, 4 * _FPS)]

    for name in "queries", "library":
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    ground_truth = {}
    for query_index, path in enumerate(shuffled_paths[:query_count]):
        clip = read_clip(path)[: _MAX_QUERY_SECONDS * _FPS]
        query_name = f"{query_index}.mp4"
        write_video(output_directory / "queries" / query_name, clip, _FPS)
        for edit_name, edit in edits.items():
            prefix = sample_distractor()
            copy = edit(clip, sample_distractor())
            suffix = sample_distractor()
            name = f"{query_index}-{edit_name}.mp4"
            write_video(
                output_directory / "library" / name, [*prefix, *copy, *suffix], _FPS, crf=20
            )
            span = [len(prefix) / _FPS, (len(prefix) + len(copy)) / _FPS]
            ground_truth[name] = {"query": query_name, "edit": edit_name, "span": span}
    (output_directory / "truth.json").write_text(json.dumps(ground_truth))


def read_frame_rate(path: str) -> Fraction:
    """Returns a file's average frame rate."""
    with av.open(path) as container:
        frame_rate = container.streams.video[0].average_rate
    assert frame_rate is not None, path
    return frame_rate


def list_split_entries(data_path: str, split: str) -> list[Entry]:
    """Returns the entries of one split of a dataset."""
    entries = list_videos(os.path.abspath(data_path)).entries
    return [entry for entry in entries if entry.split == split]


def select_clip_per_source(data_path: str, split: str) -> list[str]:
    """Returns the path of the largest clip of each source video in a split."""
    paths = [entry.path for entry in list_split_entries(data_path, split)]
    paths.sort(key=os.path.getsize)
    return sorted({re.sub(r"_c\d\d.*", "", path): path for path in paths}.values())


def main(data_path: str, output_directory: str, split: str = "test") -> None:
    clip_paths = select_clip_per_source(data_path, split)
    for name, edits in ("plain", EDITS), ("hard", HARD_EDITS):
        build_task(clip_paths, Path(output_directory, name), edits)


if __name__ == "__main__":
    main(*sys.argv[1:])
