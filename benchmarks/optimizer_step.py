"""The time of a `fit()` step beside stock Keras, without and with `history`.

The three optimizers take turns, an epoch at a time, and each figure is the median of the ratios
within a turn, so that drift in the machine's speed cancels.
"""

import argparse
import time

import keras
import numpy as np
from optimizer_models import MODELS, OPTIMIZERS, VARIANTS, build, data

# At a decay of 0.9 a byte is pushed every 52.6 steps, so each turn pays for its share of those.
STEPS = 54


class Clock(keras.callbacks.Callback):
    """Times an epoch from the end of its first step, which leaves out `fit`'s own set-up."""

    def on_train_batch_end(self, batch, logs=None):
        self.end = time.perf_counter()
        if batch == 0:
            self.start = self.end


def compare(size, name, seconds, jit_compile):
    batch = MODELS[size][1]
    x, y = data(batch * STEPS)
    models = [build(size, name, variant, jit_compile=jit_compile) for variant in VARIANTS]

    def epoch(model, epochs=1):
        clock = Clock()
        model.fit(x, y, batch, epochs, shuffle=False, verbose=0, callbacks=[clock])
        return (clock.end - clock.start) / (STEPS - 1)

    for model in models:
        epoch(model, 2)  # Compiles, and uses up the room that a new history starts with.
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        times.append([epoch(model) for model in models])
    times = np.array(times)
    _, default, history = np.median(times / times[:, :1], axis=0)
    print(
        f"| {size} | {models[0].count_params():,} | {name} "
        f"| {1e3 * np.median(times[:, 0]):.2f} ms | {default:.2f} | {history:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=OPTIMIZERS)
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    parser.add_argument("--jit", action="store_true", help="compile with jit_compile=True")
    arguments = parser.parse_args()
    print("| Model | Weights | Optimizer | Stock step | Ours | With `history` |")
    for size in arguments.models:
        for name in arguments.optimizers:
            compare(size, name, arguments.seconds, arguments.jit)
