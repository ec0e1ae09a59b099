"""The models, optimizers and data that the benchmarks of the optimizers share."""

import time

import keras
import numpy as np

import keras_revopt as kr

# Hidden widths and batch size. "convolutional" has its own layers.
MODELS = {
    "small": ((50, 50, 50), 200),
    "usual": ((192, 128), 128),
    "large": ((1024, 1024), 128),
    "convolutional": (None, 32),
}
OPTIMIZERS = {"SGD": {"learning_rate": 0.01, "momentum": 0.9}, "Adam": {}}
VARIANTS = ("stock", "default", "history")
# At a decay of 0.9 a byte is pushed every 52.6 steps, so an epoch pays for its share of those.
STEPS = 54


def build(size, name, variant, history=1000, jit_compile=False):
    keras.utils.set_random_seed(0)
    layers, widths = keras.layers, MODELS[size][0]
    if widths:
        hidden = [layers.Dense(width, activation="tanh") for width in widths]
    else:
        hidden = [layers.Reshape((28, 28, 1))]
        for filters in (16, 32, 64):
            hidden += [layers.Conv2D(filters, 3, 2), layers.BatchNormalization(), layers.ReLU()]
        hidden += [layers.Flatten(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])
    family = keras.optimizers if variant == "stock" else kr.optimizers
    settings = {**OPTIMIZERS[name], **({"history": history} if variant == "history" else {})}
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(getattr(family, name)(**settings), loss, jit_compile=jit_compile)
    return model


def data(examples):
    """Random inputs, labelled by a noisy linear teacher."""
    random = np.random.default_rng(0)
    x = random.standard_normal((examples, 784), np.float32)
    scores = x @ random.normal(size=(784, 10)) + 10 * random.normal(size=(examples, 10))
    return x, scores.argmax(1)


def step_time(model, x, y, epochs=1):
    """Seconds per step in the last epoch, leaving out its first step and so `fit`'s set-up."""
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    model.fit(x, y, len(x) // STEPS, epochs, shuffle=False, verbose=0, callbacks=[clock])
    return (ends[-1] - ends[-STEPS]) / (STEPS - 1)


def batches_of(x, y, size):
    return [(x[start : start + size], y[start : start + size]) for start in range(0, len(x), size)]
