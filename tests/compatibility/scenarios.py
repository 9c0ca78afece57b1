"""Operations on the fixtures, through the public API and relative to the current directory.

`generate_fixtures.py` records what each scenario returns under release 0.1.0, and the tests compare
what it returns now. So this file must run under both.
"""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

import vidjax

SCENARIOS = {}
_TIMING_KEYS = "videos_per_second", "input_wait"
_SAMPLED_PARAMETER_COUNT = 256
_COMMON_OVERRIDES = {"report": False, "log_every": 2, "eval.every": 0}
_VIDEO_OVERRIDES = {
    "batch_size": 8,
    "model.width": 2,
    "input.frames": 4,
    "input.size": 20,
    "input.short_side": 24,
    "eval.clips": 2,
}


class TrainingCommand(NamedTuple):
    recipe: str
    data: str
    step_count: int
    overrides: dict[str, Any]
    init: str | None = None


TRAINING_COMMANDS = {
    "custom_method": TrainingCommand(
        "swap.py:small",
        "videos",
        20,
        _VIDEO_OVERRIDES | {"optimizer.name": "sgd", "input.modality": "rgb", "eval.final": False},
    ),
    "finished": TrainingCommand(
        "finetune:small",
        "prepared",
        120,
        _VIDEO_OVERRIDES | {"optimizer.learning_rate": 0.02, "input.modality": "rgb"},
        init="runs/custom_method",
    ),
    "unfinished": TrainingCommand(
        "transrank:small",
        "prepared",
        24,
        _VIDEO_OVERRIDES | {"transrank.hidden": 8, "eval.final": False},
    ),
    "youtube8m_moe": TrainingCommand("yt8m_moe", "shards/video", 20, {"batch_size": 16}),
    "youtube8m_dbof": TrainingCommand(
        "yt8m_dbof:small",
        "extracted",
        200,
        {"batch_size": 8, "model.width": 16, "model.hidden": 8, "optimizer.learning_rate": 0.05},
    ),
}
"""The command that made each directory in `runs/`."""
INTERRUPTED_STEP = 21
"""The last step of `runs/unfinished`. It is not logged, so the checkpoint has partial metrics."""


def register_scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def run_scenario(name):
    """Returns the scenario's outputs as JSON values, with six significant digits."""
    text = json.dumps(SCENARIOS[name](), default=lambda array: array.tolist())
    return json.loads(text, parse_float=lambda digits: float(f"{float(digits):.6g}"))


def train_run(run_name, extra_step_count=0, **replaced_fields):
    """Repeats the `TrainingCommand` that made `runs/{run_name}`, with any `replaced_fields`."""
    command = TRAINING_COMMANDS[run_name]._replace(**replaced_fields)
    config = vidjax.load_config(command.recipe)
    for key, value in (_COMMON_OVERRIDES | command.overrides).items():
        config[key] = value
    config.steps = command.step_count + extra_step_count
    return vidjax.train(config, command.data, f"runs/{run_name}", command.init)


def drop_timings(results):
    return {key: value for key, value in results.items() if key not in _TIMING_KEYS}


def sample_parameters(model_path):
    """Returns evenly spaced elements of the model's parameters, in the order of their paths."""
    leaves = sorted(flatten_dict(vidjax.load(model_path).params).items())
    values = np.concatenate([np.ravel(leaf) for _, leaf in leaves])
    return values[np.linspace(0, len(values) - 1, _SAMPLED_PARAMETER_COUNT).astype(int)]


def read_metrics(run_path):
    lines = Path(run_path, "metrics.jsonl").read_text().splitlines()
    return [drop_timings(json.loads(line)) for line in lines]


def continue_run(run_name, extra_step_count=0, **replaced_fields):
    """Resumes or extends a run, and returns its results, new metrics and parameter update."""
    run_path = f"runs/{run_name}"
    stored_parameters, stored_metrics = sample_parameters(run_path), read_metrics(run_path)
    run = train_run(run_name, extra_step_count, **replaced_fields)
    metrics = read_metrics(run_path)
    assert metrics[: len(stored_metrics)] == stored_metrics, "The stored metrics were rewritten."
    return {
        "results": drop_timings(run.results),
        "metrics": metrics[len(stored_metrics) :],
        "parameter_update": sample_parameters(run_path) - stored_parameters,
    }


def key_scores_by_label(predictions, key="labels"):
    """Returns `{video: {label: score}}`, since the order of near ties depends on rounding."""
    return {
        prediction["video"]: {entry["label"]: entry["score"] for entry in prediction[key]}
        for prediction in predictions
    }


def run_inference(model_path, videos):
    model = vidjax.load(model_path)
    if isinstance(model, vidjax.Model):
        model.crop_count = 1  # The release's views. By default, they cover the whole frame.
    scores = key_scores_by_label(model.predict(videos, top=len(model.spec.classes)))
    return {"scores": scores, "embeddings": model.embed(videos)}


def search_index():
    results = vidjax.search("index", "queries")
    return {
        result["query"]: {
            "best_match": {
                key: result["matches"][0][key] for key in ("video", "query_span", "video_span")
            },
            "scores": {match["video"]: match["score"] for match in result["matches"]},
        }
        for result in results
    }


@register_scenario
def load_finished_run():
    return run_inference("runs/finished", "new_videos")


@register_scenario
def extend_finished_run():
    return continue_run("finished", extra_step_count=4)


@register_scenario
def resume_unfinished_run():
    return continue_run("unfinished")


@register_scenario
def extend_custom_method_run():
    # The same videos, as frames that do not depend on this processor's color conversion.
    return continue_run("custom_method", extra_step_count=4, data="prepared")


@register_scenario
def load_youtube8m_run():
    return run_inference("runs/youtube8m_moe", "shards/video/validate0000.tfrecord")


@register_scenario
def extend_youtube8m_run():
    return continue_run("youtube8m_moe", extra_step_count=4)


@register_scenario
def load_export():
    return run_inference("export", "prepared")


@register_scenario
def train_from_export():
    config = vidjax.load_config("linear_probe:small")
    config.update(steps=2, batch_size=8, report=False, log_every=1)
    config.eval.update(final=False, crops=1)
    return {"metrics": read_metrics(vidjax.train(config, "prepared", "runs/probe", "export"))}


@register_scenario
def load_prepared_directory():
    dataset = vidjax.open_dataset("prepared", short_side=24)
    videos = [*dataset.train.videos, *dataset.eval.videos]
    return {
        "classes": dataset.classes,
        "labels": {video.id: video.labels for video in videos},
        **run_inference("runs/finished", "prepared"),
    }


@register_scenario
def extend_prepared_directory():
    shutil.copytree("new_videos", "videos", dirs_exist_ok=True)
    return vidjax.prepare("videos", "prepared", short_side=24, workers=1)


@register_scenario
def extend_run_on_extracted_directory():
    return continue_run("youtube8m_dbof", extra_step_count=4)


@register_scenario
def extend_extracted_directory():
    shutil.copytree("new_videos", "videos", dirs_exist_ok=True)
    counts = vidjax.extract("videos", "extracted", pca="runs/youtube8m_dbof")
    return {"counts": counts, **run_inference("runs/youtube8m_dbof", "extracted/frame")}


@register_scenario
def load_index():
    return search_index()


@register_scenario
def extend_index():
    shutil.copytree("new_library", "library", dirs_exist_ok=True)
    counts = vidjax.index("library", "index")
    duplicates = [group["videos"] for group in vidjax.duplicates("index")]
    return {"counts": counts, "searches": search_index(), "duplicates": duplicates}


@register_scenario
def resume_adapter():
    adapter = vidjax.Adapter("runs/finished")
    adapter.restore("adapter.npz")
    predictions = adapter.stream("shifted_videos/second")
    adapter.save("adapter.npz")
    # The counter is not public API, and release 0.1.0 names it `videos`.
    video_count = adapter.video_count if hasattr(adapter, "video_count") else adapter.videos
    return {
        "video_count": video_count,
        "adapted": [prediction["adapted"] for prediction in predictions],
        "scores": key_scores_by_label(predictions),
        "unadapted_scores": key_scores_by_label(predictions, "unadapted"),
    }
