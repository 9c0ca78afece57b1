"""Backend-dependent defaults. No other module queries JAX for the platform.

`use_backend` overrides the detected backend, so that a CPU can trace, compile and test the program
that an accelerator would run.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from data_pipelines.storage import cache
from vidjax.runtime import compilation_cache

MIN_CACHED_COMPILE_SECONDS = 0.2
"""A program that compiles faster is not written to the compilation cache."""
_AMPERE_COMPUTE_CAPABILITY = 8
_NO_CONVOLUTION_FUSION = "xla_gpu_experimental_enable_conv_fusion", False
"""Convolution fusion pads the whole input of each strided convolution for its weight gradient."""

CompilerOption = tuple[str, str | int | bool]


@dataclasses.dataclass(frozen=True)
class BackendDefaults:
    """The kernels, dtypes and batch sizes for one device type. The defaults suit accelerators.

    Attributes:
        platform: The JAX platform name.
        compute_dtype: The activation dtype under `precision=auto`.
        frozen_network_dtype: The activation dtype of a feature network that is never trained.
        compiler_options: The XLA options that `jit` applies.
        init_compiler_options: The XLA options for weight initialization, which runs once.
        has_custom_gradients: Whether convolutions and BatchNorm with ReLU use custom gradients.
        fused_attention: The implementation of `jax.nn.dot_product_attention`, or None for unfused
            attention.
        resize_dtype: The operand and result dtype of the two matrix products that resize a crop.
        has_fast_gather: If False, images are resampled with matrix multiplications.
        inference_frames_per_device: The number of frames per inference batch.
        min_inference_examples_per_device: The minimum number of examples per inference batch.
        max_eval_videos_per_device: The maximum batch size in evaluation.
        statistics_videos_per_device: The batch size for computing source statistics.
        feature_batch_multiplier: Scales the inference batch size of feature models.
        similarity_tile_multiplier: Scales the tile size of similarity computations.
        report_flop_budget: The FLOPs that a report may spend on running the model.
    """

    platform: Literal["cpu", "gpu", "tpu"]
    compute_dtype: str = "bfloat16"
    frozen_network_dtype: str = "bfloat16"
    compiler_options: tuple[CompilerOption, ...] = ()
    init_compiler_options: tuple[CompilerOption, ...] = ()
    has_custom_gradients: bool = False
    fused_attention: Literal["cudnn", "xla"] | None = None
    resize_dtype: str = "float32"
    has_fast_gather: bool = True
    inference_frames_per_device: int = 64
    min_inference_examples_per_device: int = 4
    max_eval_videos_per_device: int = 16
    statistics_videos_per_device: int = 8
    feature_batch_multiplier: int = 4
    similarity_tile_multiplier: int = 32
    report_flop_budget: float = 1e14

    @property
    def is_cpu(self) -> bool:
        """Whether the platform is the CPU."""
        return self.platform == "cpu"


CPU = BackendDefaults(
    "cpu",
    compute_dtype="float32",
    frozen_network_dtype="float32",
    compiler_options=(
        # This pass drops the barriers that rematerialization and the CPU convolutions depend on.
        ("xla_disable_hlo_passes", "cse_barrier_expander"),
        # Leaves convolutions to Eigen. YNNPACK runs those of up to 64 channels on one core.
        (
            "xla_cpu_experimental_ynn_fusion_type",
            "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
        ),
    ),
    # Optimizing the random initializers would take half a minute.
    init_compiler_options=(("xla_backend_optimization_level", 0),),
    # Small batches stay in the processor's cache, and have little padding.
    inference_frames_per_device=4,
    min_inference_examples_per_device=1,
    max_eval_videos_per_device=2,
    statistics_videos_per_device=1,
    feature_batch_multiplier=1,
    similarity_tile_multiplier=1,
    report_flop_budget=1.5e11,
)
GPU = BackendDefaults(
    "gpu",
    compiler_options=(
        # XLA would otherwise move every 3D convolution to channels-first.
        ("xla_gpu_force_conv_nhwc", True),
        _NO_CONVOLUTION_FUSION,
    ),
    has_custom_gradients=True,
    fused_attention="cudnn",
    # float16 has the mantissa of TF32, which float32 matmuls default to, in half the bytes.
    resize_dtype="float16",
)
"""The defaults for NVIDIA GPUs of the Ampere generation and later."""
PRE_AMPERE_GPU = dataclasses.replace(
    GPU,
    compute_dtype="float32",
    frozen_network_dtype="float32",
    # Without TF32, cuDNN's float32 kernels are channels-first.
    compiler_options=(_NO_CONVOLUTION_FUSION,),
    fused_attention=None,
    resize_dtype="float32",
)
TPU = BackendDefaults("tpu", has_fast_gather=False)
REFERENCE = BackendDefaults("tpu")
"""Selects the reference implementation of every operation."""

# A user context is part of the key of JAX's tracing caches.
_override = jax.make_user_context(None)
_is_reverse_mode = jax.make_user_context(False)


def get_backend() -> BackendDefaults:
    """Returns the backend that `use_backend` set in this thread, or else the detected one."""
    return _override.value or _detect_backend()


def use_backend(backend: BackendDefaults) -> contextlib.AbstractContextManager[None]:
    """Returns a context that overrides the backend in this thread, on any device.

    Args:
        backend: The value that `get_backend` returns within the context.
    """
    return _override(backend)


def assume_reverse_mode() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which layers may use custom gradients, which rule out `jax.jvp`."""
    return _is_reverse_mode(True)


def uses_custom_gradients() -> bool:
    """Returns whether the backend has custom gradients and `assume_reverse_mode` is active."""
    return _is_reverse_mode.value and get_backend().has_custom_gradients


def get_compute_dtype(precision: str = "auto") -> DTypeLike:
    """Returns the activation dtype.

    Args:
        precision: A value of `config.precision`: a dtype name, or "auto" for the backend's default.
    """
    return jnp.dtype(get_backend().compute_dtype if precision == "auto" else precision)


def get_frozen_network_dtype() -> DTypeLike:
    """Returns the activation dtype of a feature network that is never trained."""
    return jnp.dtype(get_backend().frozen_network_dtype)


@contextlib.contextmanager
def use_precision(dtype: DTypeLike) -> Iterator[None]:
    """Makes the matmuls and convolutions traced in this context as precise as `dtype`.

    By default, a TPU rounds float32 operands to bfloat16, and a GPU since Ampere to TF32.

    Args:
        dtype: The activation dtype. Only float32 has an effect.
    """
    if jnp.dtype(dtype) != jnp.float32:
        yield
        return
    full_precision_backend = dataclasses.replace(get_backend(), resize_dtype="float32")
    with jax.default_matmul_precision("highest"), use_backend(full_precision_backend):
        yield


def make_deterministic(backend: BackendDefaults) -> BackendDefaults:
    """Returns `backend` with kernels whose results are the same in every process.

    On a GPU this also disables autotuning, whose choice of kernels depends on timing.

    Args:
        backend: The backend to modify.
    """
    if backend.platform != "gpu":
        return backend
    option = (("xla_gpu_deterministic_ops", True),)
    return dataclasses.replace(
        backend,
        compiler_options=backend.compiler_options + option,
        init_compiler_options=backend.init_compiler_options + option,
        fused_attention=None,  # cuDNN sums the bias's gradient with atomic additions.
    )


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Applies `jax.jit` with the backend's compiler options.

    Args:
        function: The function to compile. The result cannot be called inside another jit.
        **options: Passed to `jax.jit`.
    """
    return jax.jit(function, compiler_options=dict(get_backend().compiler_options), **options)


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, unless the user has already configured it."""
    if jax.process_count() > 1 and get_backend().platform == "gpu":
        return  # GPU hosts autotune together, and would wait for one that had a cached program.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.use_directory(str(cache.get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_CACHED_COMPILE_SECONDS)


@functools.cache
def _detect_backend() -> BackendDefaults:
    backend = _get_device_defaults(jax.local_devices()[0])
    options = tuple(filter(_is_option_supported, backend.compiler_options))
    return dataclasses.replace(backend, compiler_options=options)


def _get_device_defaults(device: Any) -> BackendDefaults:
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        has_bfloat16 = cpu_info.exists() and "_bf16" in cpu_info.read_text()
        return dataclasses.replace(CPU, frozen_network_dtype="bfloat16") if has_bfloat16 else CPU
    if device.platform == "tpu":
        return TPU
    major_version = str(getattr(device, "compute_capability", "")).split(".")[0]
    if not major_version.isdigit():  # Not an NVIDIA GPU.
        return BackendDefaults("gpu")
    return GPU if int(major_version) >= _AMPERE_COMPUTE_CAPABILITY else PRE_AMPERE_GPU


def _is_option_supported(option: CompilerOption) -> bool:
    """Tests an experimental option, which any XLA release may remove and then reject."""
    if "experimental" in option[0]:
        try:
            jax.jit(lambda: None).lower().compile(dict([option]))
        except jax.errors.JaxRuntimeError:
            return False
    return True
