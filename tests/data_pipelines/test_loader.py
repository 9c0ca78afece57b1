"""Tests that a batch depends only on the seed and its step."""

import os
import subprocess
import sys

import numpy as np
import pytest

from data_pipelines.loader import BatchSampler, Workers, evaluation_batches, training_batches

SOURCE = range(10)
UNGUARDED_SCRIPT = """
from data_pipelines.loader import Workers
from tests.data_pipelines.test_loader import load_batches

print(load_batches(range(2, 7), workers=Workers(processes=2))["draw"].tolist())
"""


def sample_example(source, index, rng):
    return {"index": source[index], "draw": rng.integers(2**31, size=2)}


def stack_batches(batches):
    batches = list(batches)
    return {key: np.stack([batch[key] for batch in batches]) for key in ("index", "draw")}


def load_batches(steps, batch_size=4, **options):
    return stack_batches(training_batches(SOURCE, sample_example, batch_size, steps, **options))


@pytest.mark.parametrize("batch_size", [4, 20])
def test_training_batches_cover_each_epoch_with_new_order_and_draws(batch_size):
    actual = load_batches(range(40 // batch_size), batch_size)
    epochs = actual["index"].reshape(4, 10)
    assert (np.sort(epochs) == SOURCE).all()
    assert len(np.unique(epochs, axis=0)) == 4
    assert len(np.unique(actual["draw"])) == 80


def test_training_batches_differ_when_seed_differs():
    first = load_batches(range(5), seed=0)
    second = load_batches(range(5), seed=1)
    assert (first["index"] != second["index"]).any()
    assert not set(first["draw"].flat) & set(second["draw"].flat)


def test_training_batches_are_independent_of_threads_restarts_and_hosts():
    expected = load_batches(range(8), workers=Workers(threads=1))
    np.testing.assert_equal(load_batches(range(8), workers=Workers(threads=4)), expected)
    np.testing.assert_equal(
        load_batches(range(5, 8)), {key: array[5:] for key, array in expected.items()}
    )
    second_host = load_batches(range(8), rows=slice(2, 4))
    np.testing.assert_equal(second_host, {key: array[:, 2:] for key, array in expected.items()})


def test_processes_return_same_batches_when_script_has_no_main_guard(pytestconfig, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.stdout.strip() == str(load_batches(range(2, 7))["draw"].tolist()), result.stderr


def test_loaders_yield_nothing_when_steps_or_indices_are_empty():
    assert list(training_batches(SOURCE, sample_example, 4, range(3, 3))) == []
    assert list(evaluation_batches(SOURCE, sample_example, [], 4)) == []


def test_evaluation_batches_keep_order_and_pad_last_batch():
    actual = stack_batches(evaluation_batches(SOURCE, sample_example, [7, 1, 4, 2, 9], 4))
    assert actual["index"].tolist() == [[7, 1, 4, 2], [9, 9, 9, 9]]
    second_host = stack_batches(
        evaluation_batches(SOURCE, sample_example, [7, 1, 4, 2, 9], 4, rows=slice(2, 4))
    )
    assert second_host["index"].tolist() == [[4, 2], [9, 9]]


def test_evaluation_draws_are_independent_of_batch_composition():
    batched_draws = stack_batches(evaluation_batches(SOURCE, sample_example, SOURCE, 5))[
        "draw"
    ].reshape(10, 2)
    single_draws = stack_batches(evaluation_batches(SOURCE, sample_example, [7], 1))["draw"]
    np.testing.assert_equal(single_draws[0, 0], batched_draws[7])


def test_training_batches_raise_when_example_shapes_vary():
    with pytest.raises(ValueError, match="fixed shapes"):
        list(training_batches(SOURCE, lambda _, index, rng: np.zeros(index), 4, range(1)))


def test_training_batches_equal_those_of_release_0_1_0():
    def draw_example(source, index, rng):
        return np.array([index, rng.integers(1000)])

    def draw_batch(source, indices, draw):
        return np.c_[indices, (draw(1) * 1000).astype(int)]

    examples, full_batches = (
        np.array([*training_batches(SOURCE, sampler, 3, range(3, 5), seed=7)]).tolist()
        for sampler in (draw_example, BatchSampler(draw_batch))
    )
    assert examples == [[[1, 650], [6, 47], [0, 891]], [[4, 214], [2, 347], [7, 126]]]
    assert full_batches == [[[9, 516], [8, 208], [2, 200]], [[4, 761], [1, 884], [3, 119]]]
