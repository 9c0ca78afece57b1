"""The sharding rules and the choice of a mode, from shapes alone."""

import jax
import pytest
from jax.sharding import AbstractMesh, PartitionSpec

from data_pipelines.common import resources
from vidjax.distributed.sharding import ShardingPlan
from vidjax.training.memory import get_memory_budget
from vidjax.training.sharding_mode import choose_sharding

MESH = AbstractMesh((3, 4), ("data", "fsdp"))
ALL_AXES = "data", "fsdp"


@pytest.mark.parametrize(
    ("mode", "shape", "expected"),
    [
        ("fsdp", (3, 3, 3, 48, 96), (None, None, None, None, ALL_AXES)),
        ("fsdp", (1152, 3862), (ALL_AXES,)),
        ("fsdp", (100, 128), (None, "fsdp")),
        ("fsdp", (99, 101), ("data",)),
        ("fsdp", (101, 103), ()),
        ("fsdp", (12, 12), ()),
        ("fsdp", (), ()),
        ("hybrid", (1152, 3862), ("fsdp",)),
        ("replicated", (1152, 3862), ()),
    ],
)
def test_infer_sharding_splits_largest_divisible_dimension(mode, shape, expected):
    sharding = ShardingPlan(MESH, mode).infer_sharding(jax.ShapeDtypeStruct(shape, "float32"))
    assert sharding.spec == PartitionSpec(*expected)


@pytest.mark.parametrize(
    ("requested", "mesh_shape", "budget_bytes", "expected"),
    [
        ("auto", (3, 4), 48e6, "replicated"),
        ("auto", (3, 4), 47e6, "hybrid"),
        ("auto", (3, 4), 11e6, "fsdp"),
        ("auto", (1, 4), 47e6, "fsdp"),
        ("auto", (4, 1), 47e6, "fsdp"),
        ("auto", (1, 1), 1, "replicated"),
        ("fsdp", (3, 4), 1e12, "fsdp"),
        ("replicated", (3, 4), 1, "replicated"),
    ],
)
def test_choose_sharding_returns_first_mode_that_fits(
    requested, mesh_shape, budget_bytes, expected
):
    # The kernel is 6 MB. With its gradient and Adam's two moments, the state is 24 MB.
    kernel = jax.ShapeDtypeStruct((1200, 1250), "float32")
    mesh = AbstractMesh(mesh_shape, ALL_AXES)
    plan, reason = choose_sharding(requested, mesh, budget_bytes, kernel, (kernel, kernel))
    assert plan.mode == expected
    assert "24.0 MB" in reason


def test_memory_budget_respects_cgroup_limit(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert get_memory_budget() == 400_000
