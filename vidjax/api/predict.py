"""Implements `vidjax.predict` and `vidjax.write_submission`."""

from collections.abc import Sequence
from typing import Any

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter, is_command_line
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.inference_inputs import Videos
from data_pipelines.storage import outputs
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.youtube8m import submission_format
from data_pipelines.youtube8m.shard_collection import check_class_indices
from data_pipelines.youtube8m.vocabulary import read_class_indices
from vidjax.inference.load import build_model, load, read_saved_model
from vidjax.inference.predictions import check_prediction_options, get_ensemble_classes
from vidjax.inference.registry import get_spec_family
from vidjax.inference.text_embedding import parse_candidate_labels
from vidjax.inference.video_model import get_text_embedder, select_center_crops
from vidjax.runs.run_directory import RunPaths, to_run_list
from vidjax.youtube8m.model import FeatureModel, ReadOptions, open_feature_source
from vidjax.youtube8m.submissions import write_segment_predictions, write_video_predictions


def predict(
    run: RunPaths,
    videos: Videos,
    fps: float | None = None,
    top: int = 5,
    window: float | None = None,
    stride: float | None = None,
    weights: PathLike | None = None,
    crops: int | None = None,
    candidate_labels: str | Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """Predicts the classes of videos. Unreadable videos are skipped.

    Args:
        run: A classifier's run directory, export directory or torchvision weights file, or several
            of them to average their probabilities.
        videos: Video files, directories, tables, prepared data, or uint8 arrays of shape
            [T, H, W, 3]. A YouTube-8M model accepts shards.
        fps: The frame rate, in frames per second, of inputs without timestamps. Required for
            arrays. For frame directories, None means 25.
        top: The number of classes to return per video or window.
        window: The length of a sliding window, in seconds. If None, predicts once per video.
        stride: The time between the starts of consecutive windows, in seconds. If None, equals
            `window`.
        weights: A local file with the weights of the frozen image network, as for `load`.
        crops: If set, averages this many center crops per clip, instead of the model's views.
        candidate_labels: Zero-shot class names, as a list or a comma-separated string. `run` must
            then be an X-CLIP model, such as "microsoft/xclip-base-patch32".

    Returns:
        One dict per video or window, with "video" (the id) and "labels" (a list of
        `{"label", "score"}` by descending score). A window also has "start" and "end", in seconds.

    Raises:
        InputError: If a model has no classes, the models' classes differ, or no video is readable.
    """
    classes = None if candidate_labels is None else parse_candidate_labels(candidate_labels)
    models: list[Any] = [load(path, weights) for path in to_run_list(run)]
    if classes:
        for model in models:
            get_text_embedder(model)
        models = [model.with_candidate_labels(classes) for model in models]
    for model in models:
        select_center_crops(model, crops)
    family = get_spec_family(models[0].spec)
    return family.predict_ensemble(models, videos, fps=fps, top=top, window=window, stride=stride)


def write_submission(
    run: RunPaths,
    videos: Videos,
    out: PathLike,
    segments: bool | None = None,
    classes: PathLike | None = None,
    top: int = submission_format.TOP_CLASS_COUNT,
    fps: float | None = None,
    weights: PathLike | None = None,
) -> dict[str, int]:
    """Writes a Kaggle submission for YouTube-8M.

    Args:
        run: A YouTube-8M run directory, or several to average their probabilities.
        videos: YouTube-8M shards, as files, directories or globs. A run on extracted features also
            accepts raw videos.
        out: The .csv file to write.
        segments: Whether to use the 2019 segment format. If None, it is used when the run trained
            on segments or `classes` is set.
        classes: A file of the class indices to rank segments for. If None, uses the classes that
            had segment ratings in training, or else all classes.
        top: The number of classes per video, or that a segment is ranked for. The default is 20.
        fps: The frame rate, in frames per second, of raw inputs without timestamps.
        weights: A local safetensors file with Inception's weights, for raw videos.

    Returns:
        The count "videos". The segment format also has "segments" and "classes".

    Raises:
        InputError: If `run` is not a YouTube-8M run, or `out` would overwrite another type of file.
    """
    output_path = outputs.check_output_file(
        out,
        description="a submission",
        suffixes=[".csv"],
        is_replaceable=submission_format.is_replaceable,
        parameter_name="out",
    )
    saved_models = [read_saved_model(path) for path in to_run_list(run)]
    models: list[Any] = [build_model(saved_model, weights) for saved_model in saved_models]
    if not all(isinstance(model, FeatureModel) for model in models):
        alternative = format_parameter("json") if is_command_line() else "`predict`"
        raise InputError(
            f"{format_parameter('out')} writes a YouTube-8M submission. For other runs, use "
            f"{alternative}."
        )
    class_count = len(get_ensemble_classes([model.spec for model in models]))
    check_prediction_options(top, window=None, stride=None)
    rated_classes = saved_models[0].setup_arrays.get("rated_classes")
    if segments is None:
        segments = bool(classes) or rated_classes is not None
    if classes and not segments:
        raise InputError(
            f"{format_parameter('classes')} applies only to a segment submission. Remove it, or "
            f"set {format_parameter('segments', True)}."
        )
    if classes:
        class_indices = read_class_indices(str(to_absolute_path(classes)))
    elif rated_classes is not None:
        class_indices = rated_classes.tolist()
    else:
        class_indices = list(range(class_count))
    read_options = ReadOptions(fps, skip_explicit=True)
    with open_feature_source(models, videos, read_options, requires_frames=segments) as (source, _):
        check_class_indices(source, models[0].spec.classes, models[0].features.release)
        if segments:
            return write_segment_predictions(models, source, output_path, class_indices, top)
        return write_video_predictions(models, source, output_path, top)
