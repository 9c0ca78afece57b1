"""Processes on one machine divide its cores and memory."""

from data_pipelines.common import resources
from tests.helpers.launcher import run_on_hosts
from vidjax import distributed


def print_host_usage():
    with distributed.monitor_failures():
        print(resources.get_host_usage())


def test_host_usage_counts_processes_on_one_machine(tmp_path):
    expected = resources.HostUsage(
        accelerator_count=0, processes_per_cpu_set=2, processes_per_host=2
    )
    for result in run_on_hosts(tmp_path, print_host_usage):
        assert str(expected) in result.stdout, result
