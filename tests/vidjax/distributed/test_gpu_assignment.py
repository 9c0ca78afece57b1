"""Processes that see the same GPUs divide them."""

import socket
import types

import pytest

from data_pipelines.common.errors import InputError
from tests.helpers.videos import touch_files
from vidjax.distributed import gpu_assignment

FOUR_GPUS = [f"nvidia{index}" for index in range(4)]
LOCAL = [socket.gethostname(), *FOUR_GPUS]
REMOTE = ["other-host", *FOUR_GPUS]


@pytest.fixture
def assign_gpus(tmp_path, monkeypatch):
    """A function that returns the `jax_cuda_visible_devices` of a process on a mock 4-GPU host."""
    touch_files(tmp_path, *FOUR_GPUS, "nvidiactl", "nvidia-uvm", "jax_plugins/xla_cuda13/a")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpu_assignment, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def assign_gpus(process_index, other_values, **options):
        values = {"jax_platforms": None, "jax_cuda_visible_devices": "all"} | options
        assert values.keys() <= gpu_assignment.jax.config.values.keys()
        config = types.SimpleNamespace(values=values, update=values.__setitem__)
        with monkeypatch.context() as patch:
            patch.setattr(gpu_assignment, "jax", types.SimpleNamespace(config=config))
            patch.setattr(
                gpu_assignment,
                "exchange_json_values",
                lambda value, index, _: [*other_values[:index], value, *other_values[index:]],
            )
            gpu_assignment.assign_local_gpus(process_index, len(other_values) + 1)
        return values["jax_cuda_visible_devices"]

    return assign_gpus


@pytest.mark.parametrize(
    ("process_index", "other_values", "expected"),
    [
        (0, [REMOTE], "all"),
        (0, [LOCAL], "0,1"),
        (3, [REMOTE, LOCAL, REMOTE], "2,3"),
        (2, [LOCAL] * 3, "2"),
    ],
)
def test_processes_on_one_host_divide_its_gpus(assign_gpus, process_index, other_values, expected):
    assert assign_gpus(process_index, other_values) == expected


def test_device_ids_are_relative_to_cuda_visible_devices(assign_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert assign_gpus(1, [[LOCAL[0], "2", "3"]]) == "1"
    assert assign_gpus(1, [[LOCAL[0], "0", "1"]]) == "all"


def test_explicit_device_ids_and_cpu_platform_are_unchanged(assign_gpus):
    assert assign_gpus(0, [[LOCAL[0]]], jax_cuda_visible_devices="3") == "3"
    assert assign_gpus(0, [[LOCAL[0]]] * 7, jax_platforms="cpu") == "all"


def test_assignment_raises_when_processes_outnumber_gpus(assign_gpus):
    with pytest.raises(InputError, match=r"5 processes on .* share 4 GPUs"):
        assign_gpus(0, [LOCAL] * 4)
