"""Plots how many bits each step of training destroys, for four optimizers.

Momentum and Adam forget at the constant rate of their decays. Plain SGD forgets only as far as
curvature pulls nearby weights together, and Nesterov does both.
"""

import argparse

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import keras_revopt as kr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="take fewer steps and probes")
parser.add_argument("--output", default="information_loss.png")
arguments = parser.parse_args()
epochs, probes = (2, 1) if arguments.quick else (15, 8)

digits = load_digits()
x, y = (digits.data / 16).astype("float32"), digits.target
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
OPTIMIZERS = {
    "SGD": kr.optimizers.SGD(0.2),
    "Momentum 0.9": kr.optimizers.SGD(0.05, momentum=0.9),
    "Nesterov 0.9": kr.optimizers.SGD(0.05, momentum=0.9, nesterov=True),
    "Adam": kr.optimizers.Adam(0.005),
}


def bits_over_training(optimizer):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(32, activation="tanh")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10)])
    model.compile(optimizer, loss)
    bits = []

    def measure(epoch, logs):
        bits.append(
            kr.optimizers.information_loss(optimizer, lambda: loss(y, model(x)), probes=probes)
        )

    measuring = keras.callbacks.LambdaCallback(on_epoch_end=measure)
    model.fit(x, y, batch_size=128, epochs=epochs, verbose=0, callbacks=[measuring])
    return np.array(bits)


figure = Figure(figsize=(9, 3.5), layout="constrained")
decaying, plain = figure.subplots(1, 2)
for number, (name, optimizer) in enumerate(OPTIMIZERS.items()):
    bits = bits_over_training(optimizer)
    print(f"{name}: {bits[0]:.2f} bits a step after one epoch, {bits[-1]:.2f} after {epochs}")
    axes = plain if name == "SGD" else decaying
    axes.plot(range(1, epochs + 1), bits, label=name, color=f"C{number}")
for axes in (decaying, plain):
    axes.set(xlabel="Epoch", ylabel="Bits destroyed by one step")
    axes.legend()
figure.savefig(arguments.output, dpi=120)
print(f"Wrote {arguments.output}")
