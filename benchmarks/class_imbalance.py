"""Adapts a run to shuffled, class-ordered, few-class and single-class streams, under each shift.

python -m benchmarks.class_imbalance RUN DATA [--split train] [--shifts dim,gauss] [--clips 2]
"""

import argparse
import functools
import json
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
from PIL import Image, ImageFilter

import vidjax
from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.dataset import open_collection
from data_pipelines.datasets.inference_inputs import make_stored_input
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.decoding.base import Frame
from data_pipelines.metadata import TEST, TRAIN
from data_pipelines.preparation.manifest import make_origin
from vidjax.adaptation.adapter import SourcePrediction, load_classifier
from vidjax.adaptation.corruptions import CORRUPTION_STRENGTHS
from vidjax.adaptation.stream import CORRUPTION_SHORT_SIDE, make_corrupted_input
from vidjax.adaptation.views import read_example
from vidjax.inference.video_forward import get_input_spec

MILD_SHIFTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dim": lambda frame: 0.6 * frame + 25,
    "blur": lambda frame: np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(1.5))),
    "cast": lambda frame: frame * np.array([1.15, 0.95, 0.6]),
}
_SINGLE_CLASS_VIDEO_COUNT = 50
_FEW_CLASS_COUNTS = (2, 3, 5)


def open_split(data_path: str, split_name: str) -> VideoSource:
    """Opens one split of a directory of raw videos, at the size at which `adapt` corrupts them."""
    collection = open_collection(
        make_origin(data_path, split=None, fps=25.0, subset=None),
        CORRUPTION_SHORT_SIDE,
        filter_entries=lambda entries: [entry for entry in entries if entry.split == split_name],
    )
    return VideoSource(collection, collection.videos, CORRUPTION_SHORT_SIDE)


def iter_streams(labels: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the video indices of each stream, for class indices of shape [N]."""
    rng = np.random.default_rng(0)
    classes = np.unique(labels)
    yield "shuffled", rng.permutation(len(labels))
    yield "class_ordered", np.argsort(labels, kind="stable")
    for label in classes:
        indices = rng.permutation(np.flatnonzero(labels == label))
        yield f"class_{label}", np.resize(indices, _SINGLE_CLASS_VIDEO_COUNT)
    for class_count in _FEW_CLASS_COUNTS:
        is_selected = np.isin(labels, rng.permutation(classes)[:class_count])
        yield f"{class_count}_classes", rng.permutation(np.flatnonzero(is_selected))


def read_shifted_example(
    adapter: vidjax.Adapter, source: VideoSource, shift_name: str, index: int
) -> HostBatch:
    """Reads one video under a mild shift, a corruption at severity 5, or "none"."""
    original = video = make_stored_input(source, index)
    corruption = shift_name
    if shift_name in MILD_SHIFTS:

        def render(frame: Frame) -> np.ndarray:
            return MILD_SHIFTS[shift_name](frame.render()).clip(0, 255).astype(np.uint8)

        def iter_frames() -> Generator[Frame]:
            return (x._replace(render=functools.partial(render, x)) for x in original.iter_frames())

        video, corruption = video._replace(iter_frames=iter_frames), "none"
    short_side = get_input_spec(adapter.model.network).short_side
    video = make_corrupted_input(video, corruption, severity=5, seed=[index], short_side=short_side)
    return read_example(adapter.model, adapter.config, video, index, canvas_side=short_side)


def classify_stream(
    adapter: vidjax.Adapter,
    examples: Sequence[HostBatch],
    source_predictions: Sequence[SourcePrediction],
    indices: np.ndarray,
) -> np.ndarray:
    """Returns the class index that a new adapter predicts at each position of a stream."""
    adapter.reset()
    predictions = (adapter.adapt_batch([examples[i]], [source_predictions[i]]) for i in indices)
    return np.array([prediction.probabilities.argmax() for (prediction,) in predictions])


def main() -> None:
    """Prints one JSON line per shift, with each stream's unadapted and adapted top-1 accuracy.

    The shuffled stream has a third value: the accuracy with `guard=False`.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--split", choices=(TRAIN, TEST), default=TEST)
    parser.add_argument("--shifts", default=",".join(["none", *MILD_SHIFTS, *CORRUPTION_STRENGTHS]))
    parser.add_argument("--clips", type=int, help="Clips per video. Default: the run's.")
    arguments = parser.parse_args()
    model = load_classifier(arguments.run)
    model.clip_count = arguments.clips or model.clip_count
    adapter, unguarded_adapter = vidjax.Adapter(model), vidjax.Adapter(model, guard=False)
    source = open_split(arguments.data, arguments.split)
    labels = np.array([model.spec.classes.index(video.labels[0]) for video in source.videos])
    for shift_name in arguments.shifts.split(","):
        examples = [
            read_shifted_example(adapter, source, shift_name, i) for i in range(len(source))
        ]
        source_predictions = adapter.predict_unadapted(examples)
        unadapted = np.array([x.probabilities.argmax() for x in source_predictions])
        accuracies = {}
        for name, indices in iter_streams(labels):
            adapters = [adapter, unguarded_adapter] if name == "shuffled" else [adapter]
            predictions = [unadapted[indices]]
            predictions += [
                classify_stream(x, examples, source_predictions, indices) for x in adapters
            ]
            accuracies[name] = [round(float(np.mean(x == labels[indices])), 3) for x in predictions]
        print(json.dumps({"shift": shift_name, **accuracies}), flush=True)


if __name__ == "__main__":
    main()
