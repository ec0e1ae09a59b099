"""Four training runs to tune, for the benchmarks of the search that uses hypergradients.

The defaults were chosen with "w3" in view. The other three were fixed before any search ran on
them. Each is a deterministic function of its settings: the initial weights and the order of the
batches are the same for every method and seed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

from keras_revopt.benchmarks.problem import between, one_of


@dataclass(frozen=True)
class Task:
    """
    Attributes:
        splits: Training, validation and test data, each as `(x, y)`.
        build: Maps the choices to a compiled model.
        training: Maps the settings and the model's weight shapes to the trainer's hyperparameters.
        ceiling: The loss of guessing.
    """

    name: str
    parameters: list
    splits: list
    build: Callable
    training: Callable
    steps: int
    batch_size: int
    ceiling: float
    loss: Callable | None = None
    penalty: Callable | None = None

    def choices(self, settings):
        return {p["name"]: settings[p["name"]] for p in self.parameters if p["type"] == "choice"}

    def hyperparameters(self, settings, model):
        return self.training(settings, [tuple(v.shape) for v in model.trainable_variables])


def smoothed_cross_entropy(y, prediction, smoothing):
    target = (1 - smoothing) * y + smoothing / 10
    return -tf.reduce_sum(target * tf.nn.log_softmax(prediction), -1)


def kernel_penalty(weights, l2):
    return tf.reduce_sum(l2 * tf.stack([tf.reduce_sum(w * w) for w in weights[::2]])) / 2


def _each(settings, name, count):
    return tf.stack([settings[f"{name}{layer}"] for layer in range(1, count + 1)])


def _ranges(name, count, low, high):
    return [between(f"{name}{layer}", low, high, log=True) for layer in range(1, count + 1)]


def _rates(by_layer, final, steps, warmup=None):
    """`[steps, weights]`: a geometric decay to `final` times the rate, after any warm-up."""
    done = tf.range(1.0, steps + 1) / steps
    curve = final**done if warmup is None else final**done * tf.tanh(done / warmup)
    return curve[:, None] * tf.repeat(by_layer, 2)[None]


def _weights(scales, shapes):
    """Normal kernels of deviation `scale / sqrt(fan in)`, and zero biases."""
    rng, weights = np.random.default_rng(0), []
    for layer, (kernel, bias) in enumerate(zip(shapes[::2], shapes[1::2], strict=True)):
        unit = rng.normal(size=kernel) / math.sqrt(math.prod(kernel[:-1]))
        weights += [scales[layer] * tf.constant(unit, "float32"), tf.zeros(bias)]
    return weights


def _split(x, y, training, validation):
    """Shuffles, centres the inputs, and keeps what is left for the test."""
    order = np.random.default_rng(0).permutation(len(x))
    x = (x - x[order[:training]].mean(0)).astype("float32")
    y = x if y is None else np.eye(10, dtype="float32")[y]
    parts = np.split(order, [training, training + validation])
    return [(tf.constant(x[part]), tf.constant(y[part])) for part in parts]


def _compiled(shape, stack, optimizer, loss=None):
    model = keras.Sequential([keras.Input(shape), *stack])
    model.compile(optimizer, loss or keras.losses.CategoricalCrossentropy(from_logits=True))
    return model


def _pooled(images):
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4))


def w3(images, labels):
    """A 196-32-32-10 tanh net with momentum, on 1,000 pooled images."""

    def build():
        stack = [layers.Dense(32, "tanh"), layers.Dense(32, "tanh"), layers.Dense(10)]
        return _compiled([196], stack, keras.optimizers.SGD(momentum=0.9))

    def training(s, shapes):
        return {
            "learning_rate": _rates(_each(s, "rate", 3), s["final"], 200),
            "momentum": 1 - s["friction"],
            "initial_weights": _weights(_each(s, "scale", 3), shapes),
            "l2": _each(s, "l2_", 3),
            "smoothing": s["smoothing"],
        }

    parameters = [
        *_ranges("rate", 3, 1e-3, 1.0),
        *_ranges("l2_", 3, 1e-6, 0.1),
        *_ranges("scale", 3, 0.1, 4.0),
        between("friction", 0.01, 0.5, log=True),
        between("final", 0.01, 1.0, log=True),
        between("smoothing", 0.0, 0.3),
    ]
    splits = _split(_pooled(images).reshape(-1, 196), labels, 1000, 2000)
    extras = math.log(10), smoothed_cross_entropy, kernel_penalty
    return Task("w3", parameters, splits, build, training, 200, 100, *extras)


def convnet(images, labels):
    """Two strided ReLU convolutions and a dense layer with Adam, on 1,000 pooled images."""

    def build():
        stack = [layers.Conv2D(n, 3, strides=2, activation="relu") for n in (8, 16)]
        stack += [layers.Flatten(), layers.Dense(10)]
        return _compiled([15, 15, 1], stack, keras.optimizers.Adam())

    def training(s, shapes):
        return {
            "learning_rate": _rates(_each(s, "rate", 3), s["final"], 120),
            "beta_1": 1 - s["friction"],
            "beta_2": 1 - s["forgetting"],
            "initial_weights": _weights([s["scale"]] * 3, shapes),
            "l2": _each(s, "l2_", 3),
            "smoothing": s["smoothing"],
        }

    parameters = [
        *_ranges("rate", 3, 1e-4, 0.3),
        *_ranges("l2_", 3, 1e-6, 0.1),
        between("scale", 0.1, 4.0, log=True),
        between("friction", 0.01, 0.5, log=True),
        between("forgetting", 1e-4, 0.1, log=True),
        between("final", 0.01, 1.0, log=True),
        between("smoothing", 0.0, 0.3),
    ]
    padded = np.pad(_pooled(images), [(0, 0), (0, 1), (0, 1)])[..., None]
    splits = _split(padded, labels, 1000, 2000)
    extras = math.log(10), smoothed_cross_entropy, kernel_penalty
    return Task("convnet", parameters, splits, build, training, 120, 50, *extras)


def mixed(images, labels):
    """Depth, width and activation beside eight training settings, on scikit-learn's digits."""

    def build(depth, units, activation):
        stack = [*(layers.Dense(units, activation) for _ in range(depth)), layers.Dense(10)]
        return _compiled([64], stack, keras.optimizers.SGD(momentum=0.9))

    def training(s, shapes):
        depth = len(shapes) // 2 - 1
        rates, l2 = (tf.repeat(_each(s, name, 2), [depth, 1]) for name in ("rate", "l2_"))
        return {
            "learning_rate": _rates(rates, s["final"], 150),
            "momentum": 1 - s["friction"],
            "initial_weights": _weights([s["scale"]] * (depth + 1), shapes),
            "l2": l2,
            "smoothing": s["smoothing"],
        }

    parameters = [
        one_of("depth", [1, 2]),
        one_of("units", [16, 32, 64]) | {"is_ordered": True},
        one_of("activation", ["tanh", "relu"]),
        *_ranges("rate", 2, 1e-3, 1.0),
        *_ranges("l2_", 2, 1e-6, 0.1),
        between("scale", 0.1, 4.0, log=True),
        between("friction", 0.01, 0.5, log=True),
        between("final", 0.01, 1.0, log=True),
        between("smoothing", 0.0, 0.3),
    ]
    x, y = load_digits(return_X_y=True)
    extras = math.log(10), smoothed_cross_entropy, kernel_penalty
    return Task("mixed", parameters, _split(x / 16, y, 400, 700), build, training, 150, 50, *extras)


def autoencoder(images, labels):
    """A 784-128-32-128-784 GELU autoencoder with AdamW, on 4,000 images. The long run."""
    steps = 800

    def build():
        stack = [layers.Dense(128, "gelu"), layers.Dense(32), layers.Dense(128, "gelu")]
        return _compiled([784], [*stack, layers.Dense(784)], keras.optimizers.AdamW(), "mse")

    def training(s, shapes):
        return {
            "learning_rate": _rates(_each(s, "rate", 4), s["final"], steps, s["warmup"]),
            "beta_1": 1 - s["friction"],
            "beta_2": 1 - s["forgetting"],
            "weight_decay": s["decay"],
            "initial_weights": _weights([s["scale"]] * 4, shapes),
        }

    parameters = [
        *_ranges("rate", 4, 1e-4, 0.1),
        between("decay", 1e-4, 1.0, log=True),
        between("scale", 0.1, 4.0, log=True),
        between("friction", 0.01, 0.5, log=True),
        between("forgetting", 1e-4, 0.1, log=True),
        between("warmup", 0.003, 0.5, log=True),
        between("final", 0.01, 1.0, log=True),
    ]
    flat = images.reshape(-1, 784)
    # At unit variance the loss is the share of the variance that is left unexplained.
    splits = _split(flat / math.sqrt(flat.var(0).mean()), None, 4000, 2000)
    return Task("autoencoder", parameters, splits, build, training, steps, 200, 1.0)


TASKS = {make.__name__: make for make in (w3, convnet, mixed, autoencoder)}


def load(name, data=None):
    """The task, on MNIST's 10,000 test images or on the `x` and `y` of an .npz file."""
    x, y = map(np.load(data).get, "xy") if data else keras.datasets.mnist.load_data()[1]
    return TASKS[name](x / 255, y)
