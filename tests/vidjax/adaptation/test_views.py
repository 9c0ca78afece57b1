"""Tests the clips that adaptation reads from a video."""

import numpy as np
import pytest

from data_pipelines.datasets.inference_inputs import find_inputs
from vidjax.adaptation.config import make_adaptation_config
from vidjax.adaptation.views import read_example
from vidjax.inference import Model
from vidjax.models import InputSpec, ModelSpec

SHORT_SIDE = 36


@pytest.mark.parametrize("squeeze", [False, True])
def test_test_clips_cover_the_frame_edge_but_center_clips_do_not(squeeze):
    frames = np.zeros((4, SHORT_SIDE, 64, 3), np.uint8)
    frames[:, :, :8] = 255
    (video,), _ = find_inputs(frames, SHORT_SIDE, fps=25)
    spec = ModelSpec("r2plus1d_18", input=InputSpec(2, 0.04, 32, SHORT_SIDE, "rgb"))
    model = Model(spec, {}, {}, clip_count=1, squeeze=squeeze)
    example = read_example(model, make_adaptation_config(), video, 0, SHORT_SIDE)
    assert len(example["frames"]) == (1 if squeeze else 3)
    assert example["frames"].max() > 200
    assert example["center"].max() < 50
