"""Model FLOPs utilization (MFU): the model's FLOP/s as a fraction of the devices' peak."""

import re

import jax

from vidjax.numerics.types import PyTree
from vidjax.runtime.flops import count_flops
from vidjax.training.train_step import Learner, TrainState

_PEAK_TFLOPS = {
    r"H100 PCIe": 756,
    r"H[12]00 NVL": 835,
    r"G?H[12]00\b": 989,
    r"\bB200\b": 2250,
    r"A100\b": 312,
    r"L40S\b": 362,
    r"L4\b": 121,
    r"T4\b": 65,
    r"TPU v4$": 275,
    r"TPU v5( lite|e)$": 197,
    r"TPU v5p?$": 459,
    r"TPU v6( lite|e)$": 918,
}
"""The vendors' dense 16-bit peaks. The first pattern that matches `device_kind` applies."""


def get_peak_flops(device_kind: str) -> float | None:
    """Returns one device's peak in FLOP/s, or None if it is not known.

    Args:
        device_kind: The value of `jax.Device.device_kind`.
    """
    peaks = (peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, device_kind))
    return next((1e12 * peak for peak in peaks), None)


def compute_peak_step_seconds(learner: Learner, state: TrainState, batch: PyTree) -> float | None:
    """Returns the time of one step at the peak of all devices, or None if that is not known.

    Args:
        learner: The method and its optimizer.
        state: Arrays or shapes of the training state.
        batch: An example global batch, of shape [B, ...].
    """
    if (peak_flops := get_peak_flops(jax.devices()[0].device_kind)) is None:
        return None
    return count_flops(learner.step, state, batch) / (peak_flops * jax.device_count())
