"""A backbone and a model family that are defined outside the package."""

import dataclasses

import flax.linen as nn
import numpy as np
import pytest

import vidjax
from tests.helpers import toy_method
from vidjax.inference import registry


class MeanColorBackbone(nn.Module):
    width: int = 8
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, clips, use_batch_stats=False, use_dropout=False):
        feature_map = nn.Dense(self.width, name="projection")(clips)
        return vidjax.models.Features(feature_map.mean((1, 2, 3)), {"stage1": feature_map})


@dataclasses.dataclass
class LinearModel:
    spec: vidjax.ModelSpec
    params: dict
    state: dict


class LinearFamily(vidjax.ModelFamily):
    """The regression of `tests.helpers.toy_method`, on rows in an .npz file."""

    name = "linear"
    input_description = "vectors"

    def matches_config(self, config):
        return "noise" in config

    def matches_spec(self, spec):
        return spec.backbone == "toy"

    def load_model(self, stored, weights):
        return LinearModel(stored.spec, stored.params, stored.state)

    def make_evaluators(self, request, dataset, is_original_data):
        return toy_method.make_method(request.config, dataset.info).evaluators

    def open_dataset(self, config, path):
        with np.load(path) as arrays:
            return vidjax.Dataset(arrays["train"], arrays["eval"])


def test_train_uses_backbone_defined_outside_package(tmp_path, monkeypatch):
    monkeypatch.setitem(vidjax.models.BACKBONES, "mean_color", MeanColorBackbone)
    config = vidjax.load_config("rotnet:small")
    config.update(steps=2, batch_size=4, report=False)
    config.model.update(backbone="mean_color", width=8)
    config.input.update(frames=2, size=16)
    config.eval.final = False

    run = vidjax.train(config, workdir=tmp_path / "run")

    assert run.results["steps"] == 2
    assert vidjax.load(run).params["backbone"]["projection"]["kernel"].shape == (3, 8)


def test_registered_family_trains_loads_and_evaluates(tmp_path, monkeypatch):
    dataset, data_path = toy_method.make_data(), tmp_path / "rows.npz"
    np.savez(data_path, train=dataset.train, eval=dataset.eval)
    monkeypatch.setattr(registry, "_registered_families", {})
    vidjax.register_family(LinearFamily())

    run = vidjax.train(toy_method.make_config(), data_path, tmp_path / "run")
    model = vidjax.load(run)
    results = vidjax.evaluate(run, data_path)

    assert isinstance(model, LinearModel)
    np.testing.assert_allclose(
        model.params["backbone"]["w"][:, 0], toy_method.TRUE_WEIGHTS, atol=0.05
    )
    assert results["error"] == pytest.approx(run.results["error"], abs=1e-5)

    monkeypatch.setattr(registry, "_registered_families", {})
    with pytest.raises(vidjax.InputError, match="register_family"):
        vidjax.load(run)
