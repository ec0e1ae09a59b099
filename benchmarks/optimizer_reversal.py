"""Trains with `fit`, rewinds every step, and checks the weights' bits and the stack's size."""

import argparse
import math

import numpy as np
from optimizer_models import MODELS, OPTIMIZERS, batches_of, build, data

import keras_revopt as kr

# The product of the decays, whose logarithm is the information that a step destroys.
DECAYS = {"SGD": 0.9, "Adam": 0.9 * 0.999}
BATCH, EPOCH = 32, 500


def there_and_back(size, name, steps):
    model = build(size, name, "history", history=steps)
    x, y = data(BATCH * EPOCH)
    start = model.get_weights()
    model.fit(x, y, BATCH, epochs=steps // EPOCH, shuffle=False, verbose=0)
    kr.rewind(model, batches_of(x, y, BATCH) * (steps // EPOCH))
    exact = all(map(np.array_equal, start, model.get_weights()))

    weights, sizes = model.count_params(), model.optimizer.history_bytes()
    bits, least = 8 * sizes["stack"] / weights / steps, -math.log2(DECAYS[name])
    print(
        f"| {weights:,} | {name} | {steps:,} | {'yes' if exact else 'NO'} | {bits:.4f} "
        f"| {bits / least:.3f} | {sum(sizes.values()) / weights:.0f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["small", "large"], choices=MODELS)
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=OPTIMIZERS)
    parser.add_argument("--steps", type=int, default=10_000, help=f"a multiple of {EPOCH}")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.steps % EPOCH:
        parser.error(f"--steps must be a positive multiple of {EPOCH}")
    print(
        "| Weights | Optimizer | Steps | Bit for bit | Stack, bits per weight per step "
        "| Over log2(1/decay) | Whole history, bytes per weight |"
    )
    for size in arguments.models:
        for name in arguments.optimizers:
            there_and_back(size, name, arguments.steps)
