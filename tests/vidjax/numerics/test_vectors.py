"""L2 normalization and ceiling division."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.numerics.vectors import l2_normalize


@pytest.mark.parametrize("make_array", [np.array, jnp.array])
@pytest.mark.parametrize(("epsilon", "expected"), [(1e-12, [0.6, 0.8]), (1e-6, [0.3, 0.4])])
def test_l2_normalize_bounds_norm_by_epsilon(make_array, epsilon, expected):
    vectors = make_array([[3, 4], [3e-7, 4e-7], [0, 0]], np.float32)
    actual = l2_normalize(vectors, epsilon)
    assert (type(actual), actual.dtype) == (type(vectors), np.float32)
    np.testing.assert_allclose(actual, [[0.6, 0.8], expected, [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("epsilon", [1e-6, 1e-12])
def test_l2_normalize_has_exact_gradient_that_is_finite_at_zero(epsilon):
    compute_gradient = jax.jit(jax.grad(lambda x: l2_normalize(x, epsilon)[0]))
    np.testing.assert_allclose(compute_gradient(jnp.array([3.0, 4])), [0.128, -0.096], rtol=1e-6)
    np.testing.assert_allclose(compute_gradient(jnp.zeros(2)), [1 / epsilon, 0], rtol=1e-6)


def test_l2_normalize_accumulates_half_precision_in_float32():
    actual = l2_normalize(np.array([[300], [400]], np.float16), 1e-6, axis=0)
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, [[0.6], [0.8]], rtol=1e-3)


def test_ceil_divide_rounds_up_exactly():
    assert ceil_divide(2**60 + 1, 2) == 2**59 + 1
    assert ceil_divide(np.array([0, 1, 4, 5]), 4).tolist() == [0, 1, 1, 2]
