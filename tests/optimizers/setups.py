"""What the optimizers' tests share. One set of shapes lets them share compiled programs."""

import keras
import numpy as np
import tensorflow as tf

import keras_revopt as kr

SHAPES = [(4, 8), (8,), (8, 2), (2,)]
FAMILY = {
    "sgd": ("SGD", {"learning_rate": 0.05}),
    "momentum": ("SGD", {"learning_rate": 0.05, "momentum": 0.9}),
    "nesterov": ("SGD", {"learning_rate": 0.05, "momentum": 0.9, "nesterov": True}),
    "adam": ("Adam", {"learning_rate": 0.01}),
    "amsgrad": ("Adam", {"learning_rate": 0.01, "amsgrad": True, "beta_2": 0.5}),
    "adamw": ("AdamW", {"learning_rate": 0.01, "weight_decay": 0.1}),
    "rmsprop": ("RMSprop", {"learning_rate": 0.01}),
    "rmsprop-momentum": ("RMSprop", {"learning_rate": 0.01, "momentum": 0.8}),
    "centered": ("RMSprop", {"learning_rate": 0.01, "centered": True}),
    "centered-momentum": ("RMSprop", {"learning_rate": 0.01, "centered": True, "momentum": 0.8}),
}
REVERSIBLE = [name for name in FAMILY if name != "amsgrad"]


def ours(name, /, **changes):
    kind, settings = FAMILY[name]
    return getattr(kr.optimizers, kind)(**{**settings, **changes})


def stock(name, /, **changes):
    kind, settings = FAMILY[name]
    return getattr(keras.optimizers, kind)(**{**settings, **changes})


class Descent:
    """An optimizer on variables of its own, with a smooth gradient that differs at each step."""

    def __init__(self, optimizer, shapes=SHAPES, dtype="float32", alter=None, **variable):
        random = np.random.default_rng(0)
        self.optimizer, self.alter = optimizer, alter or (lambda gradients, step: gradients)
        self.variables = [
            keras.Variable(
                random.normal(size=shape),
                dtype=dtype,
                name="bias" if len(shape) == 1 else "kernel",
                **variable,
            )
            for shape in shapes
        ]
        self.states = []

    def gradients(self, step):
        weights = [variable.numpy() for variable in self.variables]
        gradients = [(0.5 * w + np.cos(w + step)).astype(w.dtype) for w in weights]
        return self.alter([tf.constant(gradient) for gradient in gradients], step)

    def train(self, steps):
        if not self.optimizer.built:
            self.optimizer.build(self.variables)
        for _ in range(steps):
            self.states.append(self.state())
            self.optimizer.apply(self.gradients(len(self.states)), self.variables)
        return self

    def undo(self):
        """Undoes a step, and returns the state from before it."""
        self.optimizer.inverse(lambda: self.gradients(len(self.states)))
        return self.states.pop()

    def state(self):
        return [variable.numpy() for variable in [*self.variables, *self.optimizer.variables]]


def sparse_first(gradients, step):
    """The first gradient as an embedding's would be, with a row looked up twice."""
    rows = tf.constant([step % 4, 1, 1])
    slices = tf.gather(gradients[0], rows) * [[1.0], [0.5], [-0.25]]
    return [tf.IndexedSlices(slices, rows, tf.constant(SHAPES[0])), *gradients[1:]]


def model_with(optimizer, dropout=0.25, middle=(), dtype=None, **compiling):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(8, "tanh", dtype=dtype),
            *middle,
            layers.Dropout(dropout, dtype=dtype),
            layers.Dense(2, dtype=dtype),
        ]
    )
    model.compile(optimizer, "mse", **compiling)
    return model


def batches_of(count, size=8):
    random = np.random.default_rng(1)
    x = random.normal(size=(count, size, 4)).astype("float32")
    return list(zip(x, np.sin(x[..., :2]) + x[..., 2:], strict=True))


def fit(model, batches, **fitting):
    x, y, *weights = (np.concatenate(part) for part in zip(*batches, strict=True))
    fitting["sample_weight"] = weights[0] if weights else None
    model.fit(x, y, batch_size=len(batches[0][0]), shuffle=False, verbose=0, **fitting)
    return model


def state_of(model):
    return [v.numpy() for v in [*model.trainable_variables, *model.optimizer.variables]]


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other)


def assert_close(actual, expected, tolerance=1e-5):
    """Each array is within `tolerance` of its counterpart's largest element."""
    for one, other in zip(actual, expected, strict=True):
        allowed = tolerance * np.abs(other).max(initial=0)
        np.testing.assert_allclose(one, other, rtol=0, atol=allowed, equal_nan=False)
