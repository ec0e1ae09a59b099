"""A real Keras training run that is cheap enough to repeat thousands of times.

A 196-64-10 ReLU network learns pooled digits with Adam. It is compiled once: a trial resets the
weights and passes its settings in as a tensor. The loss is a deterministic function of them.
"""

import math

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.benchmarks.problem import between

EPOCHS = 32
GUESSING = math.log(10)
PARAMETERS = [
    between("rate", 1e-4, 1.0, log=True),
    between("l2", 1e-7, 0.1, log=True),
    between("scale", 0.03, 10.0, log=True),
    between("input_dropout", 0.0, 0.8),
    between("dropout", 0.0, 0.8),
    between("decay", 0.01, 1.0, log=True),  # of the rate, over all the epochs
]


def load_digits(path=None):
    """MNIST's 10,000 test images, or the `x` and `y` of an .npz file, pooled to 196 values."""
    x, y = map(np.load(path).get, "xy") if path else keras.datasets.mnist.load_data()[1]
    x = (x / 255).reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196).astype("float32")
    order = np.random.default_rng(0).permutation(len(x))
    return x[order], y[order].astype("int32")


class Training:
    """Trains on the images `rows` and validates on the last thousand."""

    def __init__(self, digits, rows, units, batch):
        x, y = digits
        self._batches = tf.reshape(x[rows], [-1, batch, 196]), tf.reshape(y[rows], [-1, batch])
        self._validation = tf.constant(x[-1000:]), tf.constant(y[-1000:])
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(units, "relu"), keras.layers.Dense(10)]
        self.model = keras.Sequential([keras.Input([196]), *layers])
        self.optimizer = keras.optimizers.Adam()
        self.optimizer.build(self.model.trainable_variables)
        self._first_weights = self.model.get_weights()
        # Dropout's draws, made once, since drawing them would take longer than training.
        shapes = [(37, batch, width) for width in (196, units)]
        self._draws = [tf.constant(np.random.default_rng(0).random(s, "float32")) for s in shapes]

    def curve(self, parameters, epochs=EPOCHS):
        """Yields the lowest validation loss so far, after each epoch."""
        settings = {p["name"]: tf.constant(parameters[p["name"]], "float32") for p in PARAMETERS}
        self._reset(settings["scale"])
        best = GUESSING
        for _ in range(epochs):
            loss = self._epoch(settings, self._batches, self._validation, self._draws)
            best = min(best, float(loss))
            yield best

    def loss(self, parameters, epochs=EPOCHS):
        return min(self.curve(parameters, epochs))

    @tf.function
    def _reset(self, scale):
        for variable, first in zip(self.model.weights, self._first_weights, strict=True):
            variable.assign(scale * first)
        for variable in self.optimizer.variables:
            variable.assign(tf.zeros_like(variable))

    @tf.function(jit_compile=True, autograph=False)
    def _epoch(self, settings, batches, validation, draws):
        model, optimizer, (images, labels) = self.model, self.optimizer, batches
        entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

        def train_on(batch):
            step = tf.convert_to_tensor(optimizer.iterations)
            done = tf.cast(step, "float32") / (EPOCHS * images.shape[0])
            optimizer.learning_rate = settings["rate"] * settings["decay"] ** done
            with tf.GradientTape() as tape:
                x, shares = (
                    tf.gather(images, batch),
                    (settings["input_dropout"], settings["dropout"]),
                )
                for layer, share, drawn in zip(model.layers, shares, draws, strict=True):
                    kept = tf.cast(tf.gather(drawn, step % drawn.shape[0]) >= share, "float32")
                    x = layer(x * kept / (1 - share))
                penalty = sum(tf.nn.l2_loss(layer.kernel) for layer in model.layers)
                loss = entropy(tf.gather(labels, batch), x) + settings["l2"] * penalty
            optimizer.apply(tape.gradient(loss, model.trainable_variables))
            return [batch + 1]

        tf.while_loop(lambda batch: batch < images.shape[0], train_on, [0])
        return entropy(validation[1], model(validation[0]))
