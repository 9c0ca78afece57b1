"""Implements `vidjax.export`."""

from data_pipelines.common.types import PathLike
from data_pipelines.storage.paths import to_absolute_path
from vidjax.exporters.pipeline import check_destination, write_export
from vidjax.inference.load import build_model, read_saved_model


def export(run: PathLike, out: PathLike, weights: PathLike | None = None) -> dict[str, str]:
    """Exports a model's weights, config and standalone functions.

    Each written file is read back and verified against the model.

    Args:
        run: A run directory, an export directory, or a torchvision weights file.
        out: The output directory. Only the files of an earlier export are replaced.
        weights: A local file with the weights of the frozen image network, as for `load`.

    Returns:
        The paths of the written files, under "weights", "config" and "function". A ViSiL model has
        "regions" and "similarity" instead of "function". A network that torchvision implements also
        has "torchvision".

    Raises:
        InputError: If `run` is not a model, or the export would overwrite other files.
    """
    output_directory = to_absolute_path(out)
    check_destination(output_directory)
    saved_model = read_saved_model(run)
    return write_export(saved_model, build_model(saved_model, weights), output_directory)
