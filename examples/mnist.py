"""The command line and the data that the MNIST examples share."""

import argparse

import keras
import numpy as np


def load(description):
    """Whether `--quick` was given, 10,000 centred images as rows, and their labels."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", metavar="FILE.npz", help="arrays x and y; by default MNIST is downloaded"
    )
    parser.add_argument("--quick", action="store_true", help="take fewer steps")
    options = parser.parse_args()
    if options.data:
        with np.load(options.data) as file:
            x, y = file["x"], file["y"]
    else:
        x, y = keras.datasets.mnist.load_data()[0]
    x = x[:10_000].reshape(len(x[:10_000]), -1).astype("float32") / 255
    return options.quick, x - x.mean(0), y[:10_000].astype("int32")


def classifier(width, hidden, optimizer):
    keras.utils.set_random_seed(0)
    body = [keras.layers.Dense(units, "tanh") for units in hidden]
    model = keras.Sequential([keras.Input((width,)), *body, keras.layers.Dense(10)])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def accuracy(trainer, state, x, y):
    return float(trainer.evaluate(state, x, y, metric=keras.metrics.sparse_categorical_accuracy))


def show_images(axes, rows, **style):
    side = round(len(rows[0]) ** 0.5)
    for axis, row in zip(axes, rows, strict=True):
        axis.imshow(np.reshape(row, (side, side)), **{"cmap": "gray", **style})
        axis.set_axis_off()
