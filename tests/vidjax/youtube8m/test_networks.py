"""Tests the YouTube-8M networks and losses against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

import vidjax
from data_pipelines.datasets.dataset import FeatureInfo
from vidjax.losses import multi_label_loss
from vidjax.models import FeatureNetwork
from vidjax.models.layers.norm import BatchNorm
from vidjax.models.youtube8m import dbof
from vidjax.models.youtube8m.aggregators import StackedLSTM, compute_statistics
from vidjax.models.youtube8m.moe_head import ClassHead
from vidjax.models.youtube8m.nextvlad import GroupedVLAD
from vidjax.numerics.whitening import fit_whitening
from vidjax.training.optimizer import make_optimizer, make_schedule

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
FRAME_LEVEL_RECIPES = [
    "yt8m_frame_logistic",
    "yt8m_dbof",
    "yt8m_lstm",
    "yt8m_lstm:paper",
    "yt8m_nextvlad",
]


def make_network(config, class_count=5, feature_dims=(12, 4)):
    features = FeatureInfo("youtube8m", 2018, *feature_dims)
    data_info = vidjax.DataInfo(
        tuple(map(str, range(class_count))), 100, 10, True, features=features
    )
    return FeatureNetwork(config.method(config, data_info).model)


def make_random_variables(module, *inputs):
    shapes = jax.eval_shape(lambda: module.init(KEY, *inputs))
    variables = jax.tree.map(lambda x: RNG.normal(0, 0.4, x.shape).astype("f4"), shapes)
    return variables | {"batch_stats": jax.tree.map(np.abs, variables.get("batch_stats", {}))}


@pytest.mark.parametrize(
    "recipe", [*FRAME_LEVEL_RECIPES, "yt8m_frame_logistic:starter", "yt8m_moe:statistics"]
)
def test_feature_network_ignores_padding_in_evaluation_and_training(recipe):
    config = vidjax.load_config(recipe)
    config.model.update(width=8, hidden=8, groups=2)
    network = make_network(config)
    frames = RNG.normal(size=(4, 9, 16)).astype("f4")
    mask = np.arange(9) < np.array([[6], [2], [0], [5]])
    variables = make_random_variables(network, frames, mask)

    @jax.jit
    def apply_in_both_modes(frames, mask):
        outputs = [
            network.apply(variables, frames, mask, is_training, mutable=True)
            for is_training in (False, True)
        ]
        return [(output["probabilities"], state["batch_stats"]) for output, state in outputs]

    padded_outputs = apply_in_both_modes(np.where(mask[..., None], frames, 1e6), mask)
    for actual, expected in zip(
        *map(jax.tree.leaves, (padded_outputs, apply_in_both_modes(frames[:, :6], mask[:, :6]))),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)
    assert np.abs(padded_outputs[0][0][0] - padded_outputs[0][0][1]).max() > 1e-4


@pytest.mark.parametrize(
    ("recipe", "expected_count"), [("yt8m_logistic", 4_452_886), ("yt8m_moe:starter", 22_252_844)]
)
def test_parameter_count_matches_starter_code(recipe, expected_count):
    network = make_network(vidjax.load_config(recipe), 3862, (1024, 128))
    shapes = jax.eval_shape(network.init, KEY, np.zeros((1, 1, 1152), "f4"), np.ones((1, 1), bool))
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == expected_count


@pytest.mark.parametrize("use_absent_gate_kernel", [False, True])
def test_class_head_matches_gated_experts_formula(use_absent_gate_kernel):
    head = ClassHead(class_count=3, expert_count=2, use_absent_gate_kernel=use_absent_gate_kernel)
    x = RNG.normal(size=(4, 5)).astype("f4")
    variables = make_random_variables(head, x)
    params = variables["params"]
    gates = softmax(
        [x @ params.get(f"gate{index}", np.zeros((5, 3))) for index in (1, 2, 3)], axis=0
    )
    expected = sum(
        gates[index - 1] * expit(x @ params[f"expert{index}"] + params[f"bias{index}"])
        for index in (1, 2)
    )
    np.testing.assert_allclose(expit(head.apply(variables, x)), expected, atol=1e-3)
    assert np.isfinite(jax.grad(lambda x: head.apply(variables, x).sum())(1e4 * x)).all()


def test_compute_statistics_matches_worked_example():
    x = jnp.array([[[1.0], [5], [3], [99]]])
    mask = jnp.array([[True, True, True, False]])
    assert compute_statistics(x, mask)[0].tolist() == pytest.approx(
        [3, (8 / 3) ** 0.5, 5, 3, 1, 1, 1]
    )


def test_stacked_lstm_matches_equations_and_weights_later_steps_more():
    lstm = StackedLSTM(width=3, layer_count=1, return_sequences=True)
    x = RNG.normal(size=(1, 4, 2)).astype("f4")
    mask = np.ones((1, 4), bool)
    variables = make_random_variables(lstm, x, mask, False)
    params = variables["params"]
    cell, output = np.zeros(3), np.zeros(3)
    for frame in x[0]:
        gates = (
            frame @ params["input1"]["kernel"]
            + params["input1"]["bias"]
            + output @ params["recurrent1"]
        )
        input_gate, candidate, forget_gate, output_gate = np.split(gates, 4)
        cell = cell * expit(forget_gate + 1) + expit(input_gate) * np.tanh(candidate)
        output = expit(output_gate) * np.tanh(cell)
    steps = lstm.apply(variables, x, mask, False)
    np.testing.assert_allclose(steps.features[0, -1], output, atol=1e-3)
    assert steps.weights.tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize("pools_first", [False, True])
def test_bag_of_frames_matches_unfused_layers_in_value_and_gradient(monkeypatch, pools_first):
    monkeypatch.setattr(dbof, "_should_pool_first", lambda x: pools_first)
    module = dbof.BagOfFrames(width=7, hidden_dim=3, activation="sigmoid", pooling="max")
    x = RNG.normal(1, 1, (24, 4, 5)).astype("f4")
    mask = np.arange(4) < np.arange(24)[:, None] % 5
    variables = make_random_variables(module, x, mask, False)

    def apply_reference(params, x):
        batch_stats = {}

        def apply_norm(name, x, mask=None):
            norm_variables = {"params": params[name], "batch_stats": variables["batch_stats"][name]}
            y, new_state = BatchNorm().apply(norm_variables, x, True, mask, mutable="batch_stats")
            batch_stats[name] = new_state["batch_stats"]
            return y

        y = apply_norm("input_norm", x, mask) @ params["projection"]["kernel"]
        y = (jax.nn.sigmoid(apply_norm("projection_norm", y, mask)) * mask[..., None]).max(1)
        y = jax.nn.sigmoid(apply_norm("hidden_norm", y @ params["hidden"]["kernel"]))
        return (y * x[:, 0, :3]).sum(), batch_stats

    def apply_module(params, x):
        steps, new_state = module.apply(
            variables | {"params": params}, x, mask, True, mutable="batch_stats"
        )
        return (steps.features[:, 0] * x[:, 0, :3]).sum(), new_state["batch_stats"]

    actual, expected = (
        jax.jit(jax.value_and_grad(function, (0, 1), has_aux=True))(variables["params"], x)
        for function in (apply_module, apply_reference)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


def test_grouped_vlad_weights_residuals_by_attention_and_assignment():
    vlad = GroupedVLAD(cluster_count=3, group_count=2)
    x = RNG.normal(size=(1, 4, 5)).astype("f4")
    mask = np.ones((1, 4), bool)
    variables = jax.jit(vlad.init, static_argnums=3)(KEY, x, mask, False)
    params = jax.tree.map(np.array, variables["params"])
    sums = np.zeros((5, 3))
    for frame in x[0] @ params["expansion"]["kernel"]:
        attention = expit(frame @ params["attention"]["kernel"])
        assignments = softmax((frame @ params["assignment"]["kernel"]).reshape(2, 3), axis=1)
        for group, vector in enumerate(frame.reshape(2, 5)):
            sums += attention[group] * assignments[group] * (vector[:, None] - params["centres"])
    expected = (sums / np.linalg.norm(sums, axis=0)).ravel()
    np.testing.assert_allclose(vlad.apply(variables, x, mask, False)[0], expected, atol=2e-3)


def test_multi_label_loss_matches_worked_examples_and_ignores_unrated_classes():
    scores = jnp.array([2.0, 0.5, -3])
    labels = jnp.array([True, False, True])
    assert multi_label_loss("hinge", scores, labels) == pytest.approx(0 + 1.5 + 4)
    class_losses = -np.log(expit([2, -0.5, -3]))
    assert multi_label_loss("logistic", scores, labels) == pytest.approx(class_losses.sum())
    assert multi_label_loss("softmax", scores, labels) == pytest.approx(
        -np.log(softmax(scores))[::2].mean()
    )
    is_rated = jnp.array([True, True, False])
    loss, gradient = jax.value_and_grad(
        lambda logits: multi_label_loss("logistic", logits, labels, is_rated)
    )(scores)
    assert (loss, gradient[2]) == (pytest.approx(class_losses[:2].sum()), 0)


def test_optimizer_matches_starter_schedule_and_clipping_and_paper_adagrad():
    config = vidjax.load_config("yt8m_moe:starter")
    schedule = make_schedule(config, 10**5)
    assert [float(schedule(step)) for step in (0, 3905, 3906)] == pytest.approx(
        [0.01, 0.01, 0.0095]
    )
    config.optimizer.update(name="sgd", learning_rate=1.0)
    gradients = {"a": jnp.array([3.0, 4]), "b": jnp.array([0.5])}

    def compute_first_update(config):
        optimizer = make_optimizer(config, make_schedule(config, 10))
        return jnp.concatenate(
            jax.tree.leaves(optimizer.update(gradients, optimizer.init(gradients), gradients)[0])
        )

    np.testing.assert_allclose(compute_first_update(config), [-0.6, -0.8, -0.5], rtol=1e-5)
    expected_adagrad_update = -np.array([3, 4, 0.5]) / np.sqrt(np.square([3, 4, 0.5]) + 0.1)
    np.testing.assert_allclose(
        compute_first_update(vidjax.load_config("yt8m_moe:paper")),
        expected_adagrad_update,
        rtol=1e-4,
    )


@pytest.mark.parametrize(("row_count", "feature_dim", "expected_dim"), [(400, 12, 8), (10, 50, 5)])
def test_fit_whitening_gives_unit_covariance_and_limits_components_by_row_count(
    row_count, feature_dim, expected_dim
):
    x = RNG.normal(size=(row_count, feature_dim)) @ RNG.normal(size=(feature_dim, feature_dim)) + 3
    whitening = fit_whitening(x, 8)
    whitened = whitening.apply(x)
    np.testing.assert_allclose(whitened.T @ whitened / row_count, np.eye(expected_dim), atol=1e-3)
    np.testing.assert_allclose(whitening.apply(whitening.invert(whitened)), whitened, atol=1e-3)
    assert whitening.variances[0] == pytest.approx(
        np.linalg.eigvalsh(np.cov(x.T, ddof=0))[-1], 1e-4
    )
