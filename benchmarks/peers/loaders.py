"""A PyTorch dataset for the finetune, transrank and dsm recipes, decoded and augmented on CPU."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch

from benchmarks.peers.clips import FrameDecoder, augment_on_cpu, decode_peer_clips
from data_pipelines.sampling.clips import (
    IDENTITY_TRANSFORM,
    parse_transform,
    sample_transformed_clips,
)
from vidjax.augment.warp import compute_spline_weights
from vidjax.models import InputSpec


@dataclass(frozen=True)
class TorchVideoDataset(torch.utils.data.Dataset):
    """Example `i` comes from video `i % len(paths)`. Clips have shape [N, 3, T, H, W]."""

    recipe: str
    clip: InputSpec
    decode: FrameDecoder
    paths: list[str]
    times: list[np.ndarray]
    labels: list[int]

    def __getitem__(self, example_index: int) -> tuple[Any, ...]:
        index = example_index % len(self.paths)
        rng = np.random.default_rng(example_index)
        return getattr(self, f"_load_{self.recipe}")(index, rng)

    def _load_finetune(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        return self._to_tensor(self._sample_views(index, ["1x"], rng)), self.labels[index]

    def _load_transrank(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        views = self._sample_views(index, ["1x", "2x", "rev"], rng)
        rotations = rng.integers(4, size=3)
        rotated_views = [
            np.rot90(view, rotation, (1, 2))
            for view, rotation in zip(views, rotations, strict=True)
        ]
        return self._to_tensor(rotated_views), rotations

    def _load_dsm(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        spec = self.clip
        times = self.times[index]
        anchor_indices = sample_transformed_clips(
            times,
            [IDENTITY_TRANSFORM],
            spec.sampled_frame_count,
            spec.interval,
            0.0,
            rng,
        )
        frame_indices = np.concatenate(
            [anchor_indices, anchor_indices + rng.integers(2, 21)]
        ) % len(times)
        unshifted, shifted = decode_peer_clips(self.decode, self.paths[index], frame_indices)
        anchor, positive, negative = (
            augment_on_cpu(frames, spec.size, rng) for frames in (unshifted, unshifted, shifted)
        )
        disturbed_views = _warp_spatially(positive, rng), _scale_optical_flow(negative, rng)
        return self._to_tensor(disturbed_views), self._to_tensor([anchor]), index

    def _sample_views(
        self, index: int, names: list[str], rng: np.random.Generator
    ) -> list[np.ndarray]:
        spec = self.clip
        transforms = list(map(parse_transform, names))
        frame_indices = sample_transformed_clips(
            self.times[index], transforms, spec.sampled_frame_count, spec.interval, 0.2, rng
        )
        clips = decode_peer_clips(self.decode, self.paths[index], frame_indices)
        return [augment_on_cpu(frames, spec.size, rng) for frames in clips]

    def _to_tensor(self, views: Any) -> torch.Tensor:
        views = np.diff(views, axis=1) if self.clip.modality == "diff" else np.stack(views)
        return torch.from_numpy(views).permute(0, 4, 1, 2, 3)


def read_jpeg_frames(directory: str, frame_indices: list[int]) -> list[np.ndarray]:
    """A `FrameDecoder` for a directory of JPEG files named by zero-based frame index."""
    return [cv2.imread(f"{directory}/{index}.jpg", cv2.IMREAD_COLOR_RGB) for index in frame_indices]


def _warp_spatially(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    side = clip.shape[1]
    shifts = rng.uniform(-0.05, 0.05, (2, 25)).astype("f") @ compute_spline_weights(side, side)
    rows, columns = np.indices((side, side), "f") + (side - 1) * shifts.reshape(2, side, side)
    return np.stack([cv2.remap(frame, columns, rows, cv2.INTER_LINEAR) for frame in clip])


def _scale_optical_flow(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    gray_frames = [
        cv2.convertScaleAbs(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), None, 56, 112)
        for frame in clip
    ]
    coordinates = np.indices(clip.shape[1:3], "f")[::-1].transpose(1, 2, 0)
    warped_frames = (
        cv2.remap(
            frame,
            coordinates - rng.uniform(0, 5) * flow.calc(current, following, None),
            None,
            cv2.INTER_LINEAR,
        )
        for frame, current, following in zip(clip, gray_frames, gray_frames[1:], strict=False)
    )
    return np.stack([clip[0], *warped_frames])
