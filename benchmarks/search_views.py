"""Compares the view protocols of search, on one frame of each of 24 edited clips.

python -m benchmarks.search_views UCF101 [SPLIT]
"""

import sys
import time
from collections.abc import Mapping

import numpy as np

import vidjax
from benchmarks import copy_task
from data_pipelines.decoding.base import Frame
from vidjax.configuration.defaults import VIEW_PROTOCOL_NAMES
from vidjax.evaluation.metrics import average_precision

FrameKey = tuple[str, int]
"""The name of an edit, or `_QUERY`, and the index of the source clip."""

_QUERY = "query"
_QUERY_COUNT = 24
_DISTRACTOR_COUNT = 12
_CLIP_LENGTH = 13  # The query is a clip's first frame, and a copy is made from its last.
_EDIT_GROUPS: dict[str, dict[str, copy_task.Edit]] = {
    "plain": {name: copy_task.EDITS[name] for name in ("crop", "borders", "overlay")},
    "hard": copy_task.HARD_EDITS,
    "aspect": {
        "pillarbox": lambda clip, _: np.pad(clip, ((0, 0), (0, 0), (29, 29), (0, 0))),
        "square": lambda clip, _: clip[:, :, 21:149],
        "wide": lambda clip, _: clip[:, 16:112],
        "portrait": lambda clip, _: clip[:, :, 49:121],
    },
    "side": {
        "left": lambda clip, _: np.pad(
            clip, ((0, 0), (0, 0), (0, 214), (0, 0)), constant_values=128
        ),
        "stacked": lambda clip, distractor: np.concatenate([clip, distractor], 2),
    },
}


def make_frames(data_path: str, split: str) -> dict[FrameKey, np.ndarray]:
    """Returns the queries and their edited copies, as uint8 of shape [H, W, 3]."""
    rng = np.random.default_rng(0)
    paths = copy_task.select_clip_per_source(data_path, split)
    indices = rng.permutation(len(paths))[: _QUERY_COUNT + _DISTRACTOR_COUNT]
    clips = [copy_task.read_clip(paths[index])[:_CLIP_LENGTH] for index in indices]
    sources, distractors = clips[:_QUERY_COUNT], clips[_QUERY_COUNT:]
    return {(_QUERY, index): clip[0] for index, clip in enumerate(sources)} | {
        (name, index): edit(clip[-2:], distractors[rng.integers(len(distractors))][:2])[-1]
        for edits in _EDIT_GROUPS.values()
        for name, edit in edits.items()
        for index, clip in enumerate(sources)
    }


def encode_frames(
    model: vidjax.SimilarityModel, frames: Mapping[FrameKey, np.ndarray]
) -> dict[FrameKey, np.ndarray]:
    """Returns each frame's codes, of shape [1, R, D]."""
    extractor = model.extractor
    results = extractor.extract_regions(
        list(frames), lambda key: extractor.iter_clips([Frame(0.0, frames[key].copy)]), model.encode
    )
    return {key: np.asarray(codes) for key, codes in results}


def compute_group_maps(
    model: vidjax.SimilarityModel, codes: Mapping[FrameKey, np.ndarray]
) -> dict[str, float]:
    """Returns the mAP within the copies of each group of edits."""
    copy_keys = [key for key in codes if key[0] != _QUERY]
    whitening = model.fit_library_whitening([codes[key] for key in copy_keys])
    targets = [model.prepare_target(codes[key], whitening) for key in copy_keys]
    queries = [model.prepare_query(codes[_QUERY, i], whitening) for i in range(_QUERY_COUNT)]
    scores = np.array([model.compute_scores(query, targets) for query in queries])
    is_copy = np.arange(_QUERY_COUNT)[:, None] == [index for _, index in copy_keys]
    metrics = {}
    for group_name, edits in _EDIT_GROUPS.items():
        mask = [name in edits for name, _ in copy_keys]
        precisions = map(average_precision, scores[:, mask], is_copy[:, mask])
        metrics[group_name] = float(np.mean(list(precisions)))
    return metrics


def main(data_path: str, split: str = "train") -> None:
    frames = make_frames(data_path, split)
    for view in VIEW_PROTOCOL_NAMES:
        model = vidjax.SimilarityModel.create_untrained().with_view(view)
        start_seconds = time.process_time()
        codes = encode_frames(model, frames)
        print(f"{view}: {len(frames)} frames in {time.process_time() - start_seconds:.0f} CPU s")
        for group_name, value in compute_group_maps(model, codes).items():
            print(f"  {group_name}: mAP {value:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
