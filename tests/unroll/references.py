"""What the trainer's tests compare against: `fit`, and finite differences in float64."""

import contextlib

import keras
import numpy as np
import tensorflow as tf


@contextlib.contextmanager
def float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        yield
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")


def regression(count=24, width=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, width)).astype("float32")
    return x, np.sin(x[:, :2] + x[:, -2:])


def small_net(optimizer=None, middle=(), **options):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(6, "tanh", **options)
    model = keras.Sequential([keras.Input((4,)), hidden, *middle, keras.layers.Dense(2)])
    model.compile(optimizer or keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    return model


def flat(tensors):
    return np.concatenate([np.ravel(tensor) for tensor in tf.nest.flatten(tensors)])


def distance(found, expected):
    return np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(flat(expected))


def check_by_differences(trainer, training, validation, values, step=1e-7, tolerance=1e-5):
    """Checks the derivative along a random direction in each hyperparameter."""
    result = trainer.hypergradients(training, validation, values)
    rng = np.random.default_rng(0)

    def loss(name, direction, size):
        moved = tf.nest.map_structure(lambda v, d: v + size * d, values[name], direction)
        state = trainer.train(*training[:2], {**values, name: moved}, *training[2:])
        return float(trainer.evaluate(state, *validation))

    for name, value in values.items():
        direction = tf.nest.map_structure(
            lambda v: rng.normal(1, 1, np.shape(v)) * np.abs(v).mean(), value
        )
        expected = (loss(name, direction, step) - loss(name, direction, -step)) / (2 * step)
        found = flat(result.gradients[name]) @ flat(direction)
        assert abs(expected) > 1e-7, f"{name} has no effect, so the check would show nothing"
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-8, err_msg=name)
    return result


def check_against_fit(model, state, training, batch_size, epochs, tolerance=1e-5):
    before = [np.array(variable) for variable in model.trainable_variables]
    weight = training[2] if len(training) > 2 else None
    model.fit(*training[:2], batch_size, epochs, verbose=0, shuffle=False, sample_weight=weight)
    changes = [flat(after) - flat(before) for after in (state.weights, model.trainable_variables)]
    assert distance(*changes) < tolerance
    for found, expected in zip(state.non_trainable, model.non_trainable_variables, strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
