"""Builds the variables that a Flax module is applied with."""

from vidjax.numerics.types import ModelState, Params, Variables


def make_variables(params: Params, state: ModelState) -> Variables:
    """Combines parameters with their normalization statistics.

    Args:
        params: The network's "params" collection.
        state: The model's state. Only "batch_stats" is used, and it may be absent.

    Returns:
        The "params" and "batch_stats" collections.
    """
    return {"params": params, "batch_stats": state.get("batch_stats", {})}
