"""A linear model for `HypergradientTuner`, with the same training written in NumPy."""

import keras
import numpy as np
import pytest

import keras_revopt as kr
from tests.tuner.tuners import assume

_random = np.random.default_rng(0)
X, X_VAL = _random.normal(size=(2, 16, 3)).astype("float32")
Y, Y_VAL = (x @ [[1.0], [-2.0], [0.5]] + _random.normal(size=(16, 1)) for x in (X, X_VAL))
DATA = {"x": X, "y": Y, "validation_data": (X_VAL, Y_VAL), "verbose": 0}
STEPS, BATCH = 6, 8


def build(hp, initializer="ones"):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer=initializer)
    model = keras.Sequential([keras.Input([3]), dense])
    model.compile(keras.optimizers.SGD(momentum=0.5), "mse", metrics=["mae"])
    return model


def training(hp, weights, steps):
    rate = hp.Float("rate", 0.01, 0.2, sampling="log")
    return {
        "learning_rate": keras.optimizers.schedules.CosineDecay(rate, steps),
        "initial_weights": [hp.Float("scale", -1.0, 1.0) * w for w in weights],
        "l2": hp.Float("l2", 0.0, 0.5),
    }


def penalty(weights, l2):
    return l2 * keras.ops.sum(weights[0] ** 2)


def make(directory, hypermodel=build, training=training, **arguments):
    arguments = {"max_trials": 2, "strategy": kr.strategies.Sobol(), "seed": 0, **arguments}
    arguments = {
        "epochs": 3,
        "batch_size": BATCH,
        "shuffle": False,
        "penalty": penalty,
        **arguments,
    }
    return kr.HypergradientTuner(
        hypermodel, training, directory=directory, project_name="p", **arguments
    )


def take_part(role, port, directory):
    assume(role, port)
    make(directory).search(**DATA)


def loss_of(rate, scale, l2, rates=None):
    if rates is None:
        rates = rate * (1 + np.cos(np.pi * np.arange(STEPS) / STEPS)) / 2
    w, velocity = np.full((3, 1), scale), 0.0
    for step in range(STEPS):
        x, y = (np.split(part, 2)[step % 2] for part in (X, Y))
        velocity = 0.5 * velocity - rates[step] * (2 * x.T @ (x @ w - y) / BATCH + 2 * l2 * w)
        w = w + velocity
    return np.mean((X_VAL @ w - Y_VAL) ** 2)


def check(trial, names=("rate", "scale", "l2")):
    """The trial has the right loss, and the right derivative for exactly these floats."""
    at = {name: trial.parameters[name] for name in ("rate", "scale", "l2")}
    assert trial.metrics["val_loss"] == pytest.approx(loss_of(**at), rel=1e-4)
    expected = {
        name: (loss_of(**at | {name: at[name] + 1e-6}) - loss_of(**at | {name: at[name] - 1e-6}))
        / 2e-6
        for name in names
    }
    assert trial.gradients.get("val_loss", {}) == pytest.approx(expected, rel=1e-3, abs=1e-5)


def check_best_model(tuner):
    (model,) = tuner.get_best_models()
    errors, metrics = X_VAL @ model.get_weights()[0] - Y_VAL, tuner.study.best().metrics
    assert metrics["val_loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert metrics["val_mae"] == pytest.approx(np.mean(abs(errors)), rel=1e-4)
    return model
