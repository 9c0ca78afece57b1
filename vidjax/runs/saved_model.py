"""A model as plain data, read from a run, an export or another framework's weight file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from data_pipelines.common.types import Arrays
from vidjax.models import ModelSpec
from vidjax.models.variables import make_variables
from vidjax.numerics.types import ModelState, Params, Variables
from vidjax.runs.checkpoints import restore_model
from vidjax.runs.run_directory import RunDirectory


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A model's specification, weights and auxiliary arrays.

    Attributes:
        path: The run, export or file that the model was read from.
        spec: The architecture and its inputs.
        params: The trainable parameters.
        state: The non-trainable state, such as batch statistics.
        config: The config values by dotted key.
        setup_arrays: The arrays of `Method.setup` that match `ModelFamily.asset_prefixes`.
        activation_statistics: A classifier's `SourceMoments` as arrays, or an empty dict.
        step: The training step of the weights, if it is known.
        step_count: The step at which their run finishes, if it is known.
        text_encoder_source: The Hub name or directory of a text encoder whose embeddings are in
            the same space as this model's, if there is one.
    """

    path: epath.Path
    spec: ModelSpec
    params: Params
    state: ModelState
    config: Mapping[str, Any]
    setup_arrays: Arrays = field(default_factory=dict)
    activation_statistics: Arrays = field(default_factory=dict)
    step: int | None = None
    step_count: int | None = None
    text_encoder_source: str | None = None

    @property
    def variables(self) -> Variables:
        """The Flax collections. A network with only LayerNorm has no batch statistics."""
        return make_variables(self.params, self.state)


def read_run_model(
    run_directory: RunDirectory, step: int, asset_prefixes: tuple[str, ...] = ()
) -> SavedModel:
    """Reads the model of one of a run's checkpoints.

    Args:
        run_directory: The run to read.
        step: The checkpoint's step.
        asset_prefixes: The name prefixes of the `Method.setup` arrays to include.
    """
    spec = run_directory.read_model_spec()
    config = run_directory.read_config()
    model = restore_model(run_directory, step)
    setup_arrays = (run_directory.read_arrays("setup") if asset_prefixes else None) or {}
    finish_arrays = run_directory.read_arrays("finish") or {}
    # If the run has been extended, the moments belong to an earlier step.
    has_current_moments = "moments" in finish_arrays and finish_arrays["step"] == step
    return SavedModel(
        path=run_directory.path,
        spec=spec,
        params=model["params"],
        state=model["state"],
        config=config,
        setup_arrays={
            name: array for name, array in setup_arrays.items() if name.startswith(asset_prefixes)
        },
        activation_statistics=finish_arrays if has_current_moments else {},
        step=step,
        step_count=run_directory.read_step_count(),
    )
