import math

import numpy as np
import pytest
import tensorflow as tf

from keras_revopt.tuner.hyperparameters import HyperParameters
from keras_revopt.tuner.watching import Watching, escaping, logging_reads

STEPS = np.arange(200, dtype="float32")


def declare(hp):
    return hp.Float("a", 1e-4, 1.0, sampling="log"), hp.Float("b", 0.0, 1.0)


def find(expression, a, b):
    def training(hp):
        return {"learning_rate": expression(hp, *declare(hp)), "momentum": 0.9}

    watching = Watching(hp := HyperParameters.of([], {"a": a, "b": b}))
    training(watching)
    return escaping(training, hp, watching.ranges())


POINTS = pytest.mark.parametrize(("a", "b"), [(1e-4, 0.0), (0.013, 0.37), (1.0, 1.0)])


@POINTS
@pytest.mark.parametrize(
    "expression",
    [
        lambda hp, a, b: a * (1 + tf.cos(np.pi * (STEPS / 200) ** (1 + b))),
        lambda hp, a, b: a * tf.minimum(1.0, STEPS / (1 + 100 * b)),
        lambda hp, a, b: [hp["a"], tf.sqrt(hp.get("b")), 0.1],
        lambda hp, a, b: tf.gather(tf.stack([a, b]), [0, 0, 1]),
        lambda hp, a, b: a * 10 ** (-6 * b * STEPS / 200),
    ],
)
def test_tensorflow_expressions_are_followed(expression, a, b):
    assert find(expression, a, b) == []


@POINTS
@pytest.mark.parametrize(
    ("expression", "names"),
    [
        (lambda hp, a, b: a * math.exp(b), ["b"]),
        (lambda hp, a, b: a + b * a.numpy() * (STEPS == 7) + float(a) / 4, ["a"]),
        (lambda hp, a, b: a * hp.values["a"] * (1 + b), ["a"]),
        (lambda hp, a, b: tf.stop_gradient(b) + b, ["b"]),
        (lambda hp, a, b: np.linspace(float(a), float(b), 200), ["a", "b"]),
    ],
)
def test_a_way_round_the_tape_is_found(expression, names, a, b):
    assert find(expression, a, b) == names


@pytest.mark.parametrize(
    ("read", "names"),
    [
        (lambda hp: hp.Float("b", 0.0, 1.0), "b"),
        (lambda hp: hp["a"], "a"),
        (lambda hp: hp.values.get("a"), "a"),
        (lambda hp: hp.Int("c", 1, 2), "c"),
        (lambda hp: {**hp.values}, "ab"),
        (lambda hp: hp.copy(), "ab"),
        (lambda hp: hp.get_config(), "ab"),
    ],
)
def test_every_way_of_reading_is_logged(read, names):
    hp, log = HyperParameters(), {}
    declare(hp)
    read(logging_reads(hp, log))
    assert log == {name: hp.values[name] for name in names}
