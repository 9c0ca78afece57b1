"""Resolves `config.sharding` to a `ShardingPlan`."""

from typing import NamedTuple

import humanize
from jax.sharding import Mesh

from vidjax.distributed.sharding import DATA_AXIS, FSDP_AXIS, ShardingMode, ShardingPlan
from vidjax.numerics.types import PyTree

_MAX_STATE_FRACTION = 0.5
"""The fraction of a device's budget for the state and gradients. The rest is for activations."""


class ShardingChoice(NamedTuple):
    """A sharding plan and the reason for choosing it.

    Attributes:
        plan: The chosen plan.
        reason: An explanation for the log.
    """

    plan: ShardingPlan
    reason: str


def choose_sharding(
    requested: str, mesh: Mesh, budget_bytes: float, params: PyTree, other_state: PyTree
) -> ShardingChoice:
    """Returns the requested plan, or for "auto" the one with the least communication that fits.

    Args:
        requested: A value of `config.sharding`.
        mesh: The devices of all processes.
        budget_bytes: The memory that the step may use on each device.
        params: The shapes of the parameters, which are also those of the gradients.
        other_state: The shapes of the optimizer's state and the method's state.
    """

    def count_bytes(mode: ShardingMode) -> int:
        return ShardingPlan(mesh, mode).count_bytes_per_device((params, params, other_state))

    limit_bytes = _MAX_STATE_FRACTION * budget_bytes
    mode: ShardingMode = "fsdp"
    if mesh.size == 1 or requested == "replicated":
        mode = "replicated"
    elif requested == "auto":
        candidates: list[ShardingMode] = ["replicated"]
        if mesh.shape[DATA_AXIS] > 1:
            candidates.append("hybrid")
        mode = next((mode for mode in candidates if count_bytes(mode) <= limit_bytes), "fsdp")

    size_text, replicated_size_text, limit_text = (
        humanize.naturalsize(byte_count)
        for byte_count in (count_bytes(mode), count_bytes("replicated"), limit_bytes)
    )
    action = {
        "replicated": "Replicating the state",
        "hybrid": f"Sharding the state over each host's {mesh.shape[FSDP_AXIS]} devices",
        "fsdp": f"Sharding the state over {mesh.size} devices",
    }[mode]
    reason = f"{action} (sharding={requested}). With its gradients it takes {size_text} per device"
    if mode != "replicated":
        reason += f", and would take {replicated_size_text} if replicated"
    if requested == "auto":
        reason += f". The limit is {limit_text}"
    return ShardingChoice(ShardingPlan(mesh, mode), f"{reason}.")
