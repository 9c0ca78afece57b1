"""Implements `vidjax.embed`."""

import numpy as np

from data_pipelines.common.types import PathLike
from data_pipelines.datasets.inference_inputs import Videos
from data_pipelines.metadata import SkippedVideo
from data_pipelines.storage import cache, filesystem
from vidjax import distributed
from vidjax.inference import Embeddings, load
from vidjax.inference.embedding_file import check_embedding_path, write_embeddings
from vidjax.inference.load import load_model_at_step
from vidjax.inference.video_model import Model, select_center_crops
from vidjax.interfaces.model_family import TrainedModel
from vidjax.numerics.trees import compute_tree_digest
from vidjax.runs.checkpoints import require_latest_step
from vidjax.runs.run_directory import RunDirectory, is_run
from vidjax.visil.model import SimilarityModel

_PROBE_SHAPE = (1, 64, 64, 3)


@distributed.monitor_failures()
def embed(
    run: PathLike,
    videos: Videos,
    out: PathLike | None = None,
    fps: float | None = None,
    weights: PathLike | None = None,
    center_crop: bool = False,
) -> Embeddings:
    """Computes an embedding vector for each video. Unreadable videos are skipped.

    Args:
        run: A run directory, an export directory, or a torchvision weights file.
        videos: Video files, directories, tables, prepared data, or uint8 arrays of shape
            [T, H, W, 3].
        out: An .npz file to write the arrays `videos` and `embeddings` to.
        fps: The frame rate, in frames per second, of inputs without timestamps. Required for
            arrays. For frame directories, None means 25.
        weights: A local file with the weights of the frozen image network, as for `load`.
        center_crop: Whether to embed each clip's center crop, instead of the model's views.

    Returns:
        A named tuple of `videos` (the N ids), `embeddings` (a float32 array of shape [N, D]) and
        `skipped` (the id and reason of each unreadable video or other file). Its attribute
        `damaged` has the id and reason of each embedded video that is truncated or corrupt.

    Raises:
        InputError: If no video is readable, or `out` would overwrite another type of file.
    """
    if out is not None and distributed.is_primary_process():
        check_embedding_path(out, get_width=lambda: None)  # Fails before the model is loaded.
    if distributed.get_process_count() > 1:
        model = _load_on_all_processes(run, weights)
    else:
        model = load(run, weights)
    select_center_crops(model, 1 if center_crop else None)
    output_path = None
    if out is not None and distributed.is_primary_process():
        output_path = check_embedding_path(out, lambda: _measure_embedding_width(model))
        filesystem.make_directory(output_path.parent)
    with distributed.enable_work_sharding():
        result = model.embed_with_ids(videos, fps)
    ids_fingerprint = cache.compute_fingerprint(result.videos)
    distributed.check_same_across_processes({"the videos": ids_fingerprint})
    process_results = distributed.gather_json_values(dict(result.damaged))  # Each read a subset.
    reasons = {
        video_id: reason for damaged in process_results for video_id, reason in damaged.items()
    }
    result.damaged = [
        SkippedVideo(name, reasons[name]) for name in result.videos if name in reasons
    ]
    if output_path is not None:
        write_embeddings(output_path, result)
    return result


def _load_on_all_processes(run: PathLike, weights: PathLike | None) -> TrainedModel:
    """Loads the checkpoint that the primary process selects, since `run` may still be training."""
    step = distributed.run_on_primary(
        lambda: is_run(run) and require_latest_step(RunDirectory.open(run))
    )
    model = (
        load_model_at_step(RunDirectory.open(run), step, weights) if step else load(run, weights)
    )
    model_digest = compute_tree_digest((model.params, model.state))
    distributed.check_same_across_processes({"the model": model_digest})
    return model


def _measure_embedding_width(model: TrainedModel) -> int | None:
    """Embeds one synthetic frame. Returns None for a model whose inputs are features."""
    if not isinstance(model, Model | SimilarityModel):
        return None
    frame = np.random.default_rng(0).integers(256, size=_PROBE_SHAPE, dtype=np.uint8)
    return model.embed(frame, fps=1).shape[1]
