"""Recovers from a corrupt batch: notice the spike, rewind to before it, and train on without it.

The damage shows only some steps after the bad batch went by, and no checkpoint was kept.
"""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_revopt as kr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="take fewer steps")
steps = 100 if parser.parse_args().quick else 600
CHECK_EVERY = 20

digits = load_digits()
x, x_val, y, y_val = train_test_split(digits.data / 16, digits.target, random_state=0)
picks = np.random.default_rng(0).integers(len(x), size=(steps, 32))
batches = [(x[rows], y[rows]) for rows in picks]
# One batch arrives unscaled and with the wrong labels.
corrupt = steps * 2 // 3
batches[corrupt] = (batches[corrupt][0] * 255, batches[corrupt][1][::-1])

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(10),
    ]
)
model.compile(
    optimizer=kr.optimizers.SGD(0.05, momentum=0.9, history=CHECK_EVERY),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)


def train_on(window):
    """Returns each batch's own loss."""
    losses = []
    for batch in window:
        model.reset_metrics()
        losses.append(model.train_on_batch(*batch)[0])
    return losses


def validate(note):
    loss, accuracy = model.evaluate(x_val, y_val, batch_size=len(x_val), verbose=0)
    print(f"{note}: validation loss {loss:.3f}, accuracy {accuracy:.1%}")


usual = np.inf
for start in range(0, steps, CHECK_EVERY):
    window = batches[start : start + CHECK_EVERY]
    losses = train_on(window)
    spikes = [index for index, loss in enumerate(losses) if not loss < 50 * usual]
    if spikes:
        culprit = spikes[0]
        validate(f"After the spike at step {start + culprit}")
        kr.rewind(model, window[culprit:])
        validate(f"Rewound {len(window) - culprit} steps")
        losses = train_on(window[culprit + 1 :]) or losses
    usual = np.median(losses)
validate("At the end")
