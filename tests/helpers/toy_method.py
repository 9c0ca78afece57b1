"""A linear regression method on plain vectors that uses the hooks of `Method`."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import vidjax

TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5, 3.0])


def make_data(train_count=64, eval_count=21, seed=0):
    """Returns offset inputs, which a run can fit only by subtracting the mean from `setup`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(train_count + eval_count, 4))
    x -= x[:train_count].mean(0)
    rows = np.column_stack([x + 50, x @ TRUE_WEIGHTS + 1]).astype(np.float32)
    return vidjax.Dataset(rows[:train_count], rows[train_count:])


def make_method(config, data):
    """Returns the toy method. Its state counts loss calls and examples."""

    def sample(source, index, rng, assets):
        return {"x": source[index, :4] - assets["mean"], "y": source[index, 4]}

    def init(key, batch, assets):
        params = {"backbone": {"w": jax.random.normal(key, (4, 1))}, "fixed": jnp.ones((1, 1))}
        return params, {
            "mean": jnp.asarray(assets["mean"]),
            "example_count": jnp.zeros(()),
            "calls": 0,
        }

    def predict(params, x):
        return (x @ params["backbone"]["w"] + params["fixed"])[:, 0]

    def loss(params, state, batch, key):
        x = batch["x"] + config.noise * jax.random.normal(key, batch["x"].shape)
        errors = predict(params, x) - batch["y"]
        state = {**state, "calls": state["calls"] + 1}
        return jnp.square(errors).mean(), vidjax.Aux(state, {"bias": errors.mean()}, errors)

    def score(params, state, rows):
        error = jnp.abs(predict(params, rows[:, :4] - state["mean"]) - rows[:, 4])
        return {"error": error, "target": rows[:, 4]}

    return vidjax.Method(
        model=vidjax.ModelSpec("toy"),
        sample=sample,
        init=init,
        loss=loss,
        update=lambda params, state, errors: (
            params,
            {**state, "example_count": state["example_count"] + len(errors)},
        ),
        trainable=lambda params: {"backbone": True, "fixed": False},
        setup=lambda source: {"mean": source[:, :4].mean(0)},
        finish=lambda params, state, source: {"w": params["backbone"]["w"], "rows": len(source)},
        evaluators=(vidjax.Evaluator(lambda source, index, rng: source[index], score),),
    )


def make_config(**overrides):
    """Returns the toy config. In `overrides`, a double underscore stands for a dot."""
    config = vidjax.base_config()
    config.update(method=make_method, noise=0.01, steps=60, batch_size=8, log_every=10)
    config.optimizer.update(learning_rate=0.05, reference_batch=8, momentum=0.5)
    config.eval.batch_size, config.report = 4, False
    for name, value in overrides.items():
        config[name.replace("__", ".")] = value
    return config


def wrap_sampler(wrapper):
    """Returns `make_method`, under the same name, with `wrapper` applied to its sampler."""

    @functools.wraps(make_method)
    def make_wrapped_method(config, data):
        method = make_method(config, data)
        return dataclasses.replace(method, sample=wrapper(method.sample))

    return make_wrapped_method


def inject_at_example(example_count, action):
    """Returns a `make_method` that calls `action` when this process loads its nth example."""
    call_counter = itertools.count(1)

    def wrapper(sample):
        def sample_with_action(*args, **kwargs):
            if next(call_counter) == example_count:
                action()
            return sample(*args, **kwargs)

        return sample_with_action

    return wrap_sampler(wrapper)


def train(workdir, data=None, **overrides):
    """Trains the toy method, on the toy data by default."""
    return vidjax.train(make_config(**overrides), data or make_data(), workdir)
