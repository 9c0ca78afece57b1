"""Serializable model specifications, which a run stores as model.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

MODALITIES = ("rgb", "diff")


class InputSpec(msgspec.Struct, frozen=True):
    """The clip format of a video model, which mirrors `config.input`.

    Attributes:
        frames: The number of frames that the backbone receives.
        interval: The time between frames in seconds. An integer is not converted to a float,
            because digests cover its JSON text.
        size: The height and width of a crop in pixels.
        short_side: The shorter side of a frame in pixels, before cropping.
        modality: "rgb" for frames, or "diff" for differences of consecutive frames.
    """

    frames: int = msgspec.field(name="frames")
    interval: int | float = msgspec.field(name="interval")
    size: int = msgspec.field(name="size")
    short_side: int = msgspec.field(name="short_side")
    modality: str = msgspec.field(name="modality")

    @property
    def sampled_frame_count(self) -> int:
        """The number of frames to read per clip. Frame differences require one additional frame."""
        return self.frames + 1 if self.modality == "diff" else self.frames


class FeatureSpec(msgspec.Struct, frozen=True):
    """The input features of a YouTube-8M model.

    Attributes:
        space: Identifies the feature space. Features with equal `space` are compatible.
        rgb: The dimension of the RGB features.
        audio: The dimension of the audio features, or zero if they are unused.
        sampling: How frames are selected: `config.input.sampling`.
        frames: The number of frames per video: `config.input.frames`.
        release: The year of the YouTube-8M release whose class indices the model uses, or zero.
        categories: Each class's top-level category.
        pre_pca_dim: The RGB dimension before PCA if the model inverts the PCA, or zero.
    """

    space: str = msgspec.field(name="space")
    rgb: int = msgspec.field(name="rgb")
    audio: int = msgspec.field(name="audio")
    sampling: str = msgspec.field(name="sampling")
    frames: int = msgspec.field(name="frames")
    release: int = msgspec.field(name="release")
    categories: tuple[str, ...] = msgspec.field(name="categories")
    pre_pca_dim: int = msgspec.field(name="unreduced")


@dataclass(frozen=True)
class HeadSpec:
    """A linear layer or an MLP that follows the backbone.

    Attributes:
        outputs: The output dimension.
        hidden: The width of the hidden layers. Zero selects a single linear layer.
        depth: The number of hidden layers of an MLP.
        norms: The positions of BatchNorm: any of "input", "hidden" and "output". With "l2", the
            input is L2-normalized.
        source: The name of the head's input: "embedding" or an earlier head.
        experts: The number of experts per class, in a YouTube-8M mixture-of-experts head.
        learns_absent_gate: Whether such a head learns the gate of the expert that always predicts
            that the class is absent.
    """

    outputs: int
    hidden: int = 0
    depth: int = 1
    norms: Sequence[str] = ()
    source: str = "embedding"
    experts: int = 0
    learns_absent_gate: bool = False


@dataclass(frozen=True)
class ModelSpec:
    """The information from which a model is rebuilt.

    Attributes:
        backbone: The backbone's name.
        options: The backbone's options, such as `width`.
        input: The clip format, or None if the model does not take video.
        heads: The heads, by output name.
        classes: For a classifier, the names of the outputs of its "classes" head.
        multi_label: Whether a video can have several labels.
        features: The input features of a YouTube-8M model, or None.
    """

    backbone: str
    options: Mapping[str, Any] = field(default_factory=dict)
    input: InputSpec | None = None
    heads: Mapping[str, HeadSpec] = field(default_factory=dict)
    classes: Sequence[str] = ()
    multi_label: bool = False
    features: FeatureSpec | None = None

    @classmethod
    def from_config(cls, config: Any, **heads: HeadSpec) -> "ModelSpec":
        """Creates the spec of a video model.

        Args:
            config: A config with `model` and `input` sections.
            **heads: The heads, by output name.
        """
        options = config.model.to_dict()
        input_spec = InputSpec(
            frames=config.input.frames,
            interval=config.input.interval,
            size=config.input.size,
            short_side=config.input.short_side,
            modality=config.input.modality,
        )
        backbone = options.pop("backbone")
        return cls(backbone=backbone, options=options, input=input_spec, heads=heads)

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON values by stored key."""
        record = _ModelRecord(
            backbone=self.backbone,
            options=dict(self.options),
            input=self.input,
            heads={name: _HeadRecord.from_spec(head) for name, head in self.heads.items()},
            classes=tuple(self.classes),
            multi_label=self.multi_label,
            features=self.features,
        )
        return msgspec.to_builtins(record, enc_hook=lambda numpy_value: numpy_value.tolist())

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ModelSpec":
        """Restores a spec from the result of `to_json`.

        Args:
            fields: The JSON values by stored key.

        Raises:
            ValueError: If a field is missing or has the wrong type. The message names the field.
        """
        record = msgspec.convert(fields, _ModelRecord)
        return cls(
            backbone=record.backbone,
            options=record.options,
            input=record.input,
            heads={name: head.to_spec() for name, head in record.heads.items()},
            classes=record.classes,
            multi_label=record.multi_label,
            features=record.features,
        )


class _HeadRecord(msgspec.Struct, frozen=True):
    """The stored form of `HeadSpec`, without its defaults: they would hide a missing key."""

    outputs: int = msgspec.field(name="outputs")
    hidden: int = msgspec.field(name="hidden")
    depth: int = msgspec.field(name="depth")
    norms: tuple[str, ...] = msgspec.field(name="norms")
    source: str = msgspec.field(name="source")
    experts: int = msgspec.field(name="experts")
    learns_absent_gate: bool = msgspec.field(name="learns_absent_gate")

    @classmethod
    def from_spec(cls, spec: HeadSpec) -> "_HeadRecord":
        return cls(
            outputs=spec.outputs,
            hidden=spec.hidden,
            depth=spec.depth,
            norms=tuple(spec.norms),
            source=spec.source,
            experts=spec.experts,
            learns_absent_gate=spec.learns_absent_gate,
        )

    def to_spec(self) -> HeadSpec:
        return HeadSpec(
            outputs=self.outputs,
            hidden=self.hidden,
            depth=self.depth,
            norms=self.norms,
            source=self.source,
            experts=self.experts,
            learns_absent_gate=self.learns_absent_gate,
        )


class _ModelRecord(msgspec.Struct, frozen=True):
    """The stored form of `ModelSpec`, without its defaults."""

    backbone: str = msgspec.field(name="backbone")
    options: dict[str, Any] = msgspec.field(name="options")
    input: InputSpec | None = msgspec.field(name="input")
    heads: dict[str, _HeadRecord] = msgspec.field(name="heads")
    classes: tuple[str, ...] = msgspec.field(name="classes")
    multi_label: bool = msgspec.field(name="multi_label")
    features: FeatureSpec | None = msgspec.field(name="features")
