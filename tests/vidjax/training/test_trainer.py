"""Training, resuming and extending a run, with the toy method."""

import json
import time

import numpy as np
import pytest

import vidjax
from tests.helpers import toy_method
from tests.helpers.recipes import read_latest_weights, read_logged_metric
from tests.helpers.toy_method import train, wrap_sampler
from vidjax.evaluation.runner import EvaluationRunner
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory
from vidjax.training import memory
from vidjax.training.metrics import MetricAccumulator
from vidjax.training.optimizer import make_schedule


def read_weights(run):
    return np.asarray(read_latest_weights(run)["params"]["backbone"]["w"])[:, 0]


def train_until_read_error(workdir):
    """Leaves a run that a read error has stopped after step 35."""
    method = toy_method.inject_at_example(35 * 8 + 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(workdir, method=method, checkpoint_every=20, loader__threads=1)
    assert checkpoints.list_steps(RunDirectory.open(workdir)) == [20, 35]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("toy"), eval__every=25, eval__videos=5)


def test_train_fits_toy_data_and_calls_method_hooks(run):
    model = read_latest_weights(run)
    np.testing.assert_allclose(read_weights(run), toy_method.TRUE_WEIGHTS, atol=0.02)
    assert run.results["error"] < 0.02
    assert model["params"]["fixed"] == 1  # Frozen parameters have no weight decay.
    assert (model["state"]["calls"], model["state"]["example_count"]) == (60, 60 * 8)
    finish_assets = np.load(run.path / "assets" / "finish.npz")
    np.testing.assert_array_equal(finish_assets["w"][:, 0], read_weights(run))
    assert finish_assets["rows"] == 64


def test_final_evaluation_counts_each_example_once(run):
    assert run.results["eval_videos"] == 21
    assert run.results["target"] == pytest.approx(toy_method.make_data().eval[:, 4].mean())


def test_periodic_evaluation_uses_one_fixed_subset(run):
    means = read_logged_metric(run.path, "eval/target")
    assert list(means) == [25, 50]
    assert means[25] == means[50] != pytest.approx(run.results["target"])


def test_train_writes_complete_run_directory(run):
    names = {path.name for path in run.path.iterdir()}
    assert {"config.json", "model.json", "assets", "checkpoints", "metrics.jsonl"} < names
    assert any(name.startswith("events.out.tfevents") for name in names)
    assert json.loads((run.path / "results.json").read_text()) == run.results
    assert (run.results["steps"], run.results["train_videos"]) == (60, 64)
    assert run.results["videos_per_second"] > 0
    assert 0 <= run.results["input_wait"] <= 1


def test_resumed_run_matches_uninterrupted_run(run, tmp_path):
    train_until_read_error(tmp_path)
    resumed = train(tmp_path, loader__threads=3)
    np.testing.assert_array_equal(read_weights(resumed), read_weights(run))
    steps = [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").open()]
    assert steps == [1, 10, 20, 30, 40, 50, 60]


def test_train_returns_or_extends_run_when_it_is_finished(tmp_path):
    first_run = train(tmp_path, steps=5)
    assert train(tmp_path, steps=5).results == first_run.results
    (tmp_path / "report.html").write_text("user content")
    extended_run = train(tmp_path, steps=60, report=True)
    assert (tmp_path / "report.html").read_text() == "user content"
    assert read_latest_weights(extended_run)["state"]["calls"] == 60
    assert extended_run.results["error"] < first_run.results["error"] / 10


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 1}, "seed: 0, now 1"),
        ({"steps": 30}, "length: 60 steps, now 30"),
        ({"data": vidjax.Dataset(range(70), range(21))}, "removed: the eval array"),
        ({"data": toy_method.make_data(seed=1)}, "changed: the eval array, the train array"),
    ],
)
def test_resume_raises_with_difference_when_config_or_data_changed(run, overrides, message):
    original_config = (run.path / "config.json").read_text()
    with pytest.raises(vidjax.InputError, match=message):
        train(run.path, **overrides)
    assert (run.path / "config.json").read_text() == original_config


def test_extension_raises_when_run_is_unfinished(tmp_path):
    train_until_read_error(tmp_path)
    with pytest.raises(vidjax.InputError, match="only a finished run can be extended"):
        train(tmp_path, steps=100)


def test_default_directory_is_reused_only_by_the_same_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [train(None, steps=2, seed=seed).path.name for seed in (0, 1, 0, 1)]
    assert names == ["run", "run-2", "run", "run-2"]


def test_train_raises_and_writes_nothing_when_directory_has_other_files(tmp_path):
    (tmp_path / "config.json").write_text("user content")
    with pytest.raises(vidjax.InputError, match="is not a run"):
        train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_train_raises_when_run_directory_is_locked(tmp_path):
    with (
        RunDirectory(tmp_path).acquire_lock(),
        pytest.raises(vidjax.InputError, match="locked by another process"),
    ):
        train(tmp_path)


def test_train_saves_no_checkpoint_when_loss_is_not_finite(tmp_path):
    with pytest.raises(vidjax.InputError, match=r"Non-finite .* at step \d+"):
        train(tmp_path, optimizer__learning_rate=1e6)
    assert checkpoints.get_latest_step(RunDirectory.open(tmp_path)) == 0


def test_microbatches_match_full_batch_gradient(tmp_path):
    full_batch_run, microbatch_run = (
        train(tmp_path / str(count), steps=6, noise=0.0, microbatches=count) for count in (1, 4)
    )
    np.testing.assert_allclose(
        read_weights(microbatch_run), read_weights(full_batch_run), atol=1e-5
    )
    assert read_latest_weights(microbatch_run)["state"]["example_count"] == 6 * 8


def test_train_uses_microbatches_and_remat_when_step_exceeds_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_get_local_memory_budget", lambda: 1)
    run = train(tmp_path, steps=2)
    stored_config = json.loads((run.path / "config.json").read_text())
    assert (stored_config["microbatches"], stored_config["remat"]) == (8, True)


def test_input_wait_is_high_when_loader_is_slow(tmp_path):
    def delay_sampler(sample):
        return lambda *args, **kwargs: time.sleep(0.01) or sample(*args, **kwargs)

    run = train(tmp_path, steps=15, method=wrap_sampler(delay_sampler), loader__threads=1)
    assert run.results["input_wait"] > 0.5


def test_epochs_set_step_count(tmp_path):
    assert train(tmp_path, epochs=1.5).results["steps"] == 1.5 * 64 / 8


@pytest.mark.parametrize(("name", "factor"), [("sgd", 4), ("adamw", 2)])
def test_schedule_scales_with_step_count_and_batch_size(name, factor):
    config = toy_method.make_config(batch_size=32, optimizer__name=name, optimizer__warmup=0.1)
    for steps in (100, 1000):
        rates = make_schedule(config, steps)(np.arange(steps + 1))
        assert rates.argmax() == steps // 10
        assert rates.max() == pytest.approx(0.05 * factor)
        assert rates[0] > 0 == pytest.approx(rates[-1])
    assert make_schedule(config, 1)(0) == pytest.approx(0.05 * factor)


def test_steps_schedule_decays_at_milestones():
    config = toy_method.make_config(optimizer__schedule="steps", optimizer__warmup=0.1)
    rates = make_schedule(config, 100)(np.array([10, 59, 60, 79, 80, 99]))
    np.testing.assert_allclose(rates, [0.05, 0.05, 0.005, 0.005, 0.0005, 0.0005], rtol=1e-5)


def test_finished_run_is_unchanged_when_extension_or_evaluation_is_interrupted(
    tmp_path, monkeypatch
):
    def train(**overrides):
        return vidjax.train(
            toy_method.make_config(**overrides), toy_method.make_data(), tmp_path
        ).results

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    unevaluated_results = train(eval__final=False)
    for owner, name, overrides in (
        (MetricAccumulator, "add_step_metrics", {"steps": 60_000}),
        (EvaluationRunner, "evaluate_all", {}),
    ):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, raise_interrupt)
            train(**overrides)
        assert train(eval__final=False) == unevaluated_results
    assert "error" in train()
    assert "error" in train(eval__final=False)
    assert train(steps=70)["steps"] == 70


@pytest.mark.parametrize("name", ["a b,'\"=é#?%20[*]{x}", "a\\b"])
def test_train_saves_weights_or_raises_when_path_has_special_characters(tmp_path, name):
    if "\\" in name:
        with pytest.raises(vidjax.InputError, match="backslash"):
            train(tmp_path / name, steps=2)
        return
    train(tmp_path / name, steps=2)
    assert read_latest_weights(train(tmp_path / name, steps=3))["state"]["calls"] == 3
    assert [path.name for path in tmp_path.iterdir()] == [name]


RECIPE = """
import dataclasses
from tests.helpers import toy_method as toy
SCALE = 1.0
def scale_loss(value):
    return SCALE * value
def make_method(config, data):
    method = toy.make_method(config, data)
    def loss(*arguments):
        value, aux = method.loss(*arguments)
        return scale_loss(value), aux
    return dataclasses.replace(method, loss=loss)
def get_config():
    return toy.make_config(method=make_method, steps=2)
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SCALE = 1.0", "SCALE = 2.0", "the method's code"),
        ("SCALE * value", "SCALE + value", "the method's code"),
        ("steps=2)", "steps=3)  # Longer.", None),
        ("scale_loss(value), aux", "(scale_loss(value),   aux)  # The same.", None),
    ],
)
def test_resume_raises_only_when_method_code_changed(tmp_path, old, new, message):
    def train_recipe(text):
        (tmp_path / "custom.py").write_text(text)
        return vidjax.train(str(tmp_path / "custom.py"), toy_method.make_data(), tmp_path / "run")

    train_recipe(RECIPE)
    if message:
        with pytest.raises(vidjax.InputError, match=message):
            train_recipe(RECIPE.replace(old, new) + "\n")
    else:
        expected_steps = 3 if "steps=3" in new else 2
        assert train_recipe(RECIPE.replace(old, new)).results["steps"] == expected_steps


def test_train_raises_when_loss_is_not_scalar(tmp_path):
    (tmp_path / "custom.py").write_text(RECIPE.replace("scale_loss(value), aux", "aux.extras, aux"))
    with pytest.raises(vidjax.InputError, match=r"must be a scalar, but has shape \(8,\)"):
        vidjax.train(str(tmp_path / "custom.py"), toy_method.make_data(), tmp_path / "run")


@pytest.mark.parametrize(
    "call",
    [
        lambda: vidjax.train({"steps": 2}),
        lambda: vidjax.train("finetune:small", ["a.mp4"]),
        lambda: vidjax.evaluate(object()),
        lambda: vidjax.export(object(), "out"),
    ],
)
def test_api_raises_when_path_argument_has_wrong_type(call):
    with pytest.raises(vidjax.InputError, match="Expected a path, got"):
        call()
