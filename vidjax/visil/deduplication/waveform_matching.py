"""Decides whether a few seconds of audio are a lossy copy of a mix of another track's channels.

Within `_WAVEFORM_RANGE_HERTZ`, codecs preserve most of the waveform, and the power of every band.
So a frame differs if most of its waveform does, as in a dub, or if some bands' power does, as under
a voice-over. Outside that range, codecs drop or synthesize content, so only tones are compared.
"""

import numpy as np

from data_pipelines.decoding.audio import SAMPLE_RATE

_FRAME_LENGTH = 1024
_HOP_LENGTH = _FRAME_LENGTH // 2
_HANN_WINDOW = np.hanning(_FRAME_LENGTH).astype(np.float32)
# With this scale, the powers of a frame's bins add up to the mean square of its samples.
_TAPER = _HANN_WINDOW * np.sqrt(2 / (_FRAME_LENGTH * np.square(_HANN_WINDOW).sum()))
_WAVEFORM_RANGE_HERTZ = 60, 3400
_BINS_PER_BAND = 4
_FIRST_BIN, _STOP_BIN = (
    round(hertz * _FRAME_LENGTH / SAMPLE_RATE) for hertz in _WAVEFORM_RANGE_HERTZ
)
_BAND_COUNT = (_STOP_BIN - _FIRST_BIN) // _BINS_PER_BAND
_WAVEFORM_BINS = slice(_FIRST_BIN, _FIRST_BIN + _BAND_COUNT * _BINS_PER_BAND)

_SILENCE_POWER = 10 ** (-75 / 10)  # In dB relative to full scale. 16-bit dither is at -96.
_MAX_BAND_GAIN = 1.4
_MAX_ERROR_FRACTION = 0.6
_MAX_BAND_POWER_RATIO = 6
_MAX_ADDED_FRACTION = 0.003
_MASKED_POWER_FRACTION = 0.1
# The ends of two encodings may differ by this much, because of their padding.
_MAX_MISMATCH_FRAME_COUNT = round(0.25 * SAMPLE_RATE / _HOP_LENGTH)
_MAX_PRE_ECHO_FRAME_COUNT = 4
_MIN_PEAK_POWER_FRACTION = 0.03
_MAX_PEAK_POWER_RATIO = 10
_MIX_RCOND = 1e-4
_EPSILON = 1e-20


def find_audible_channels(samples: np.ndarray) -> np.ndarray:
    """Returns whether each channel is above the level of silence, as bool of shape [channels].

    Args:
        samples: Float samples of shape [channels, N].
    """
    return samples.var(1) > _SILENCE_POWER


def find_best_lag(reference: np.ndarray, channel: np.ndarray) -> int:
    """Returns the index in `reference` at which `channel` has the highest normalized correlation.

    Args:
        reference: Float samples of shape [channels, M].
        channel: Float samples of shape [N], where N <= M.
    """
    reference = reference.astype(np.float64)
    length = reference.shape[1]
    spectra = np.fft.rfft(reference) * np.fft.rfft(channel - channel.mean(), length).conj()
    correlations = np.fft.irfft(spectra, length)[:, : length - len(channel) + 1]
    prefix_energies = np.pad(np.square(reference).sum(0).cumsum(), (1, 0))
    energies = prefix_energies[len(channel) :] - prefix_energies[: -len(channel)]
    return int(np.argmax(np.square(correlations).sum(0) / (energies + _SILENCE_POWER)))


def find_mismatched_channels(reference: np.ndarray, samples: np.ndarray) -> list[int]:
    """Returns the indices of the audible channels of `samples` that no mix of `reference` matches.

    Args:
        reference: Float samples of shape [reference channels, N].
        samples: Float samples of shape [channels, N], aligned with `reference`.
    """
    reference_spectrograms = _compute_spectrograms(reference)
    audible_indices = np.flatnonzero(find_audible_channels(samples))
    mismatched_indices = []
    for index, actual in zip(
        audible_indices.tolist(), _compute_spectrograms(samples[audible_indices]), strict=True
    ):
        expected = _fit_mix(reference_spectrograms, actual)
        if _has_waveform_mismatch(expected, actual) or _has_peak_mismatch(expected, actual):
            mismatched_indices.append(index)
    return mismatched_indices


def _compute_spectrograms(samples: np.ndarray) -> np.ndarray:
    """Maps samples of shape [channels, N] to complex values of shape [channels, frames, bins]."""
    centered = samples - samples.mean(1, keepdims=True)
    frames = np.lib.stride_tricks.sliding_window_view(centered, _FRAME_LENGTH, 1)[:, ::_HOP_LENGTH]
    return np.fft.rfft(frames * _TAPER)


def _fit_mix(reference: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Mixes `reference` [channels, frames, bins] by least squares to match `target` [frames, bins].

    The fit uses the waveform range, unless that range is silent in `target`.
    """
    powers = _compute_power(target).mean(0)
    is_in_range = powers[_WAVEFORM_BINS].sum() > _MIX_RCOND * powers.sum() + _SILENCE_POWER
    bins = _WAVEFORM_BINS if is_in_range else slice(None)
    channels = reference[..., bins].reshape(len(reference), -1)
    gram = np.einsum("in,jn->ij", channels.conj(), channels)
    projections = np.einsum("in,n->i", channels.conj(), target[:, bins].ravel())
    weights = np.linalg.lstsq(gram, projections, _MIX_RCOND)[0]
    return np.einsum("i,itf->tf", weights, reference)


def _has_waveform_mismatch(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Compares two spectrograms of shape [frames, bins] within the waveform range."""
    frame_powers = _compute_power(actual).sum(1)
    expected, actual = (
        spectrogram[:, _WAVEFORM_BINS].reshape(-1, _BAND_COUNT, _BINS_PER_BAND)
        for spectrogram in (expected, actual)
    )
    # A gain per band absorbs delays of less than a sample, and the codecs' filters.
    gains = (actual * expected.conj()).sum((0, 2)) / (
        _compute_power(expected).sum((0, 2)) + _EPSILON
    )
    magnitudes = np.abs(gains).clip(1 / _MAX_BAND_GAIN, _MAX_BAND_GAIN)
    expected = expected * (magnitudes * np.exp(1j * np.angle(gains)))[:, None]
    errors = _compute_power(actual - expected).sum(2)
    band_powers = np.stack([_compute_power(expected).sum(2), _compute_power(actual).sum(2)])
    local_powers = _sum_neighbors(band_powers)
    is_band_different = local_powers.max(0) > _MAX_BAND_POWER_RATIO * local_powers.min(0)
    masking_power = _MASKED_POWER_FRACTION * frame_powers.mean()
    signal_powers = band_powers.max(0).sum(1) + masking_power
    is_different = (errors.sum(1) > _MAX_ERROR_FRACTION * signal_powers + _SILENCE_POWER) | (
        (errors * is_band_different).sum(1) > _MAX_ADDED_FRACTION * signal_powers + _SILENCE_POWER
    )
    audible_count = np.count_nonzero(frame_powers > masking_power)
    max_count = np.clip(audible_count // 2, _MAX_PRE_ECHO_FRAME_COUNT, _MAX_MISMATCH_FRAME_COUNT)
    return bool(np.count_nonzero(is_different) > max_count)


def _has_peak_mismatch(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Returns whether either spectrogram [frames, bins] has a strong tone that the other lacks."""
    powers = np.stack([_compute_power(expected).mean(0), _compute_power(actual).mean(0)])
    min_power = _MIN_PEAK_POWER_FRACTION * powers[1].sum() + _SILENCE_POWER
    stronger, weaker = powers.max(0), powers.min(0)
    return bool(((stronger > min_power) & (stronger > _MAX_PEAK_POWER_RATIO * weaker)).any())


def _sum_neighbors(powers: np.ndarray) -> np.ndarray:
    """Adds to each frame of `powers` [2, frames, bands] the previous and the next frame."""
    padded = np.pad(powers, ((0, 0), (1, 1), (0, 0)), "edge")
    return padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]


def _compute_power(spectrogram: np.ndarray) -> np.ndarray:
    return np.square(spectrogram.real) + np.square(spectrogram.imag)
