"""Counts a function's FLOPs by tracing it. XLA's own count is unavailable on accelerators."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from vidjax.runtime import backend


def count_flops(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the FLOPs of matrix products and convolutions under the reference backend.

    Args:
        function: A traceable function.
        *arguments: Its arguments: pytrees of arrays or `jax.ShapeDtypeStruct`s of any shape.
    """
    with backend.use_backend(backend.REFERENCE):
        return _count_jaxpr_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def _count_jaxpr_flops(jaxpr: Any) -> float:
    return sum(map(_count_equation_flops, jaxpr.eqns))


def _count_equation_flops(equation: Any) -> float:
    name = equation.primitive.name
    params = equation.params
    if name == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        reduction_size = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
    elif name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        reduction_size = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        # With input dilation, the other kernel taps multiply inserted zeros.
        reduction_size /= math.prod(params["lhs_dilation"])
    else:
        flop_counts = list(map(_count_jaxpr_flops, core.jaxprs_in_params(params)))
        if name == "scan":
            return params["length"] * sum(flop_counts)
        return max(flop_counts) if name == "cond" else sum(flop_counts)
    return 2.0 * equation.outvars[0].aval.size * reduction_size
