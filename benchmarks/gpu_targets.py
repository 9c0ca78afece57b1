"""GPU descriptions that let XLA compile for a GPU on a machine without one."""

import dataclasses
import os
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from vidjax.distributed.sharding import make_mesh
from vidjax.runtime import backend

_COMMON_PROPERTIES = """
  threads_per_warp: 32
  threads_per_block_limit: 1024
  shared_memory_per_block: 49152
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
"""


class GpuTarget(NamedTuple):
    """A GPU model to compile for, and the backend defaults that apply to it."""

    name: str
    properties: str
    """Fields of XLA's `GpuDeviceInfoProto`, in text format."""
    defaults: backend.BackendDefaults


H100 = GpuTarget(
    "NVIDIA H100 80GB HBM3",
    """
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_core_limit: 2048
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
""",
    # cuDNN builds its attention kernel through the driver, so only a real GPU can compile that.
    dataclasses.replace(backend.GPU, fused_attention="xla"),
)
T4 = GpuTarget(
    "Tesla T4",
    """
  cuda_compute_capability { major: 7 minor: 5 }
  core_count: 40
  fpus_per_core: 64
  clock_rate_ghz: 1.59
  device_memory_size: 15835660288
  memory_bandwidth: 320064000000
  l2_cache_size: 4194304
  threads_per_core_limit: 1024
  shared_memory_per_block_optin: 65536
  shared_memory_per_core: 65536
""",
    backend.PRE_AMPERE_GPU,
)


def make_compile_only_mesh(target: GpuTarget, device_count: int) -> Mesh:
    """Returns a mesh of compile-only devices. It must be called before JAX is initialized."""
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    config = f"""
platform_name: "CUDA"
device_description_str: "{target.name}"
dnn_version_info {{ major: 9 minor: 30 }}
runtime_version {{ major: 13 minor: 0 }}
gpu_device_info {{ {target.properties} {_COMMON_PROPERTIES} }}
"""
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=config, topology=f"1x1x{device_count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise SystemExit(f"XLA's GPU compiler needs pip install '.[cuda]' ({error}).") from None
    return make_mesh(topology.devices)
