"""Writes the sample of the present format: `python -m tests.optimizers.samples.write`."""

from pathlib import Path

import keras
import numpy as np

import keras_revopt as kr

STEPS = 30


def exact_batch(step):
    """Small whole numbers, so that every machine computes the gradient with the same bits."""
    x = (np.arange(16).reshape(4, 4) * (step + 1) % 7 - 3).astype("float32")
    return x, x[:, :2] + step % 3


@keras.saving.register_keras_serializable("keras_revopt_tests")
def linear_loss(y_true, y_pred):
    return keras.ops.sum(y_true * y_pred, axis=-1)


if __name__ == "__main__":
    from keras_revopt.optimizers.record import FORMAT

    start = keras.initializers.Constant(0.3)
    layer = keras.layers.Dense(2, kernel_initializer=start, bias_initializer=start)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5, seed=1), layer])
    model.compile(kr.optimizers.SGD(0.01, momentum=0.25, history=STEPS), linear_loss)
    for step in range(STEPS):
        model.train_on_batch(*exact_batch(step))
    model.save(Path(__file__).with_name(f"format-{FORMAT}.keras"))
