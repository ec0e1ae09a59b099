"""The time of a `fit()` step beside stock Keras, without and with `history`.

The three optimizers take turns, an epoch at a time, and each figure is the median of the ratios
within a turn, so that drift in the machine's speed cancels.
"""

import argparse
import time

import numpy as np
from optimizer_models import MODELS, OPTIMIZERS, STEPS, VARIANTS, build, data, step_time


def compare(size, name, seconds, jit_compile):
    x, y = data(MODELS[size][1] * STEPS)
    models = [build(size, name, variant, jit_compile=jit_compile) for variant in VARIANTS]

    for model in models:  # Compiles, and uses up the room that a new history starts with.
        step_time(model, x, y, epochs=2)
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        times.append([step_time(model, x, y) for model in models])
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
