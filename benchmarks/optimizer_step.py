"""The time of a `fit()` step beside stock Keras, without and with `history`.

The three optimizers take turns, an epoch at a time, and each figure is the median of the ratios
within a turn, so that drift in the machine's speed cancels.
"""

import argparse
import time

import keras
import numpy as np

import keras_revopt as kr

# Hidden widths, batch size, and steps in a turn.
MODELS = {"small": ((50, 50, 50), 200, 100), "large": ((1024, 1024), 128, 15)}
OPTIMIZERS = {"SGD": {"learning_rate": 0.01, "momentum": 0.9}, "Adam": {}}


class Clock(keras.callbacks.Callback):
    """Times an epoch from the end of its first step, which leaves out `fit`'s own set-up."""

    def on_train_batch_end(self, batch, logs=None):
        self.end = time.perf_counter()
        if batch == 0:
            self.start = self.end


def build(widths, optimizer, jit):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="tanh") for width in widths]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=jit)
    return model


def compare(size, name, turns, jit):
    widths, batch, steps = MODELS[size]
    random = np.random.default_rng(0)
    x = random.normal(size=(batch * steps, 784)).astype("float32")
    y = random.integers(0, 10, len(x))
    ours, settings = getattr(kr.optimizers, name), OPTIMIZERS[name]
    stock = getattr(keras.optimizers, name)(**settings)
    optimizers = [stock, ours(**settings), ours(**settings, history=1000)]
    models = [build(widths, optimizer, jit) for optimizer in optimizers]

    def epoch(model):
        clock, began = Clock(), time.perf_counter()
        model.fit(x, y, batch_size=batch, shuffle=False, verbose=0, callbacks=[clock])
        return (clock.end - clock.start) / (steps - 1), clock.start - began

    first = [epoch(model)[1] for model in models]
    times = np.array([[epoch(model)[0] for model in models] for _ in range(turns)])
    _, default, history = np.median(times / times[:, :1], axis=0)
    print(
        f"| {models[0].count_params():,} | {name} | {1e3 * np.median(times[:, 0]):.2f} ms "
        f"| {default:.2f} | {history:.2f} | " + ", ".join(f"{t:.1f}" for t in first) + " s |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=OPTIMIZERS)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--jit", action="store_true", help="compile with jit_compile=True")
    arguments = parser.parse_args()
    print("| Weights | Optimizer | Stock step | Ours | With history | First step of each |")
    for size in arguments.models:
        for name in arguments.optimizers:
            compare(size, name, arguments.turns, arguments.jit)
