"""Which clips and crops of a video a model receives in evaluation and inference."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from data_pipelines.common.errors import make_unknown_name_error
from data_pipelines.datasets.video_source import compute_squeezed_size
from data_pipelines.decoding.base import Size
from vidjax.configuration.defaults import VIEW_PROTOCOL_NAMES
from vidjax.models import InputSpec

WHOLE_FRAME = "whole_frame"
"""Overlapping squares of the frame's full shorter side, weighted by their content."""
CENTER_CROP = "center_crop"
"""The papers' protocol: the mean over the central `input.size` pixels of evenly spaced squares."""

# Crops are added in pairs, so that one is always centered. A pair extends the covered length by at
# most these sixteenths of a side. Rows are closer than columns, since a vertical offset cuts off a
# person's head or feet. The count changes at aspect ratios that videos rarely have, such as 1.81.
_HORIZONTAL_PAIR_EXTENT = 13
_VERTICAL_PAIR_EXTENT = 9
_EXTENT_UNITS_PER_SIDE = 16


@dataclass(frozen=True)
class ViewProtocol:
    """The views of a video, and by its name the rule that aggregates their outputs.

    Attributes:
        name: `WHOLE_FRAME` or `CENTER_CROP`.
        clip_count: The number of evenly spaced clips per video.
        fixed_crop_count: The number of crops per clip, or None if the frame's size determines it.
        squeeze: Whether `WHOLE_FRAME` first shortens the frame's longer side, so that one crop
            covers aspect ratios of up to 13:7.
    """

    name: str
    clip_count: int
    fixed_crop_count: int | None = None
    squeeze: bool = False

    @classmethod
    def create(
        cls, name: str | None, clip_count: int, crop_count: int | None, squeeze: bool = False
    ) -> "ViewProtocol":
        """Returns the protocol that the `eval.views`, `eval.clips` and `eval.crops` keys select.

        Args:
            name: The protocol's name. It applies only if `crop_count` is None.
            clip_count: The number of clips per video.
            crop_count: If set, selects `CENTER_CROP` with this many crops per clip.
            squeeze: The value of `eval.squeeze`. It applies only to `WHOLE_FRAME`.
        """
        if crop_count is not None:
            return cls(CENTER_CROP, clip_count, crop_count)
        if name == CENTER_CROP:
            return cls(name, clip_count, 1)
        if name != WHOLE_FRAME:
            raise make_unknown_name_error("eval.views", str(name), VIEW_PROTOCOL_NAMES)
        return cls(name, clip_count, squeeze=squeeze)

    @classmethod
    def from_config(cls, eval_config: Mapping[str, Any]) -> "ViewProtocol":
        """Returns the protocol of a run's scores.

        Args:
            eval_config: The run's `config.eval`. In format version 1, it has no "views".
        """
        return cls.create(
            eval_config.get("views"),
            eval_config["clips"],
            eval_config["crops"],
            bool(eval_config.get("squeeze")),
        )

    def with_single_center_crop(self) -> "ViewProtocol":
        """Returns the protocol of embeddings: this one, unless it has several center crops."""
        return replace(self, fixed_crop_count=1) if self.name == CENTER_CROP else self

    def count_crops(self, frame_size: Size) -> int:
        """Returns the number of crops per clip.

        Args:
            frame_size: The frame's height and width.
        """
        if self.fixed_crop_count is not None:
            return self.fixed_crop_count
        if self.squeeze:
            frame_size = compute_squeezed_size(frame_size)
        return count_covering_crops(*frame_size, short_side=min(frame_size))

    def get_view_spec(self, spec: InputSpec) -> InputSpec:
        """Returns a spec whose center crop is the part of a square crop that the network receives.

        Args:
            spec: The model's input spec.
        """
        if self.name == CENTER_CROP:
            return spec
        return InputSpec(spec.frames, spec.interval, spec.size, spec.size, spec.modality)


def count_covering_crops(height: int, width: int, short_side: int) -> int:
    """Returns the number of evenly spaced, overlapping squares that cover a frame.

    It is 1 for a square frame, 3 for 4:3, 3:4 and 16:9, 5 for 9:16 and 21:9, and 7 for 3:1.

    Args:
        height: The frame's height. Every argument may be a symbolic dimension.
        width: The frame's width.
        short_side: The minimum of `height` and `width`.
    """

    def count_pairs(length: int, pair_extent: int) -> int:
        divisor = pair_extent * short_side
        return (_EXTENT_UNITS_PER_SIDE * (length - short_side) + divisor - 1) // divisor

    horizontal_pair_count = count_pairs(width, _HORIZONTAL_PAIR_EXTENT)
    return 1 + 2 * (horizontal_pair_count + count_pairs(height, _VERTICAL_PAIR_EXTENT))
