"""Tests the assignment of groups to a holdout set and to folds."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.common.errors import InputError
from data_pipelines.splits.stratification import assign_group_folds, select_holdout

examples = st.lists(
    st.tuples(st.integers(0, 9), st.sets(st.sampled_from("abcd")).map(sorted).map(tuple)),
    min_size=1,
    max_size=40,
)
"""Lists of a group and a label set."""


def count_labels(label_sets, mask):
    return Counter(label for index in np.flatnonzero(mask) for label in label_sets[index])


@given(examples, st.floats(0.01, 0.99))
def test_holdout_keeps_groups_whole_and_every_class_in_training(rows, fraction):
    groups, label_sets = np.array([group for group, _ in rows]), [labels for _, labels in rows]
    is_held_out = select_holdout(groups, label_sets, fraction)
    assert not np.isin(groups[is_held_out], groups[~is_held_out]).any()
    assert set(count_labels(label_sets, ~is_held_out)) == set().union(*label_sets)
    assert select_holdout(groups[::-1], label_sets[::-1], fraction)[::-1].tolist() == list(
        is_held_out
    )


@pytest.mark.parametrize("fraction", [0.1, 0.25, 0.5])
def test_holdout_has_the_fraction_of_each_class_when_labels_are_multiple_and_unbalanced(fraction):
    rng = np.random.default_rng(0)
    label_sets = [tuple(np.flatnonzero(rng.random(4) < [0.6, 0.3, 0.1, 0.02])) for _ in range(2000)]
    is_held_out = select_holdout(rng.integers(500, size=2000), label_sets, fraction)
    held_out_counts = count_labels(label_sets, is_held_out)
    for label, size in count_labels(label_sets, np.ones(2000)).items():
        assert held_out_counts[label] / size == pytest.approx(fraction, rel=0.1, abs=0.02)
    assert is_held_out.mean() == pytest.approx(fraction, rel=0.05)


def test_holdout_has_the_fraction_overall_when_every_class_rounds_down():
    label_sets = [(index % 50,) for index in range(700)]
    assert select_holdout(np.arange(700), label_sets, 0.1).sum() == 70


def test_holdout_takes_the_smaller_group_when_a_class_has_two():
    groups = np.repeat([0, 1], [20, 10])
    assert select_holdout(groups, [("a",)] * 30, 0.1).tolist() == (groups == 1).tolist()


def test_holdout_prefers_low_ranks_and_excludes_infinite_ones():
    ranks = np.array([np.inf, 2, 1, 0, np.inf, np.inf])
    is_held_out = select_holdout(np.arange(6), [("a",)] * 4 + [("b",)] * 2, 0.4, ranks)
    assert np.flatnonzero(is_held_out).tolist() == [2, 3]


@given(examples, st.integers(2, 4))
def test_folds_keep_groups_whole_and_are_not_empty(rows, fold_count):
    groups, label_sets = np.array([group for group, _ in rows]), [labels for _, labels in rows]
    if len(set(groups)) < fold_count:
        with pytest.raises(InputError, match="Use fewer folds"):
            assign_group_folds(groups, label_sets, fold_count)
        return
    folds = assign_group_folds(groups, label_sets, fold_count)
    assert set(folds) == set(range(fold_count))
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))


def test_folds_have_equal_shares_of_each_class():
    groups = np.repeat(np.arange(24), np.tile([4, 4, 4, 1, 1, 1], 4))
    label_sets = [("rare" if group < 6 else "common",) for group in groups]
    folds = assign_group_folds(groups, label_sets, 3)
    for fold_index in range(3):
        assert count_labels(label_sets, folds == fold_index) == {"rare": 5, "common": 15}
