"""Learns a rate and a momentum for each step and each weight tensor, and the initial scales.

The experiment of Maclaurin, Duvenaud and Adams (2015), "Gradient-based hyperparameter
optimization through reversible learning", section 3.1.
"""

import keras
import matplotlib.pyplot as plt
import mnist
import numpy as np
import tensorflow as tf

import keras_revopt as kr

STEPS = 100
quick, x, y = mnist.load(__doc__)
model = mnist.classifier(x.shape[1], [50, 50, 50], keras.optimizers.SGD(momentum=0.5))
variables = model.trainable_variables
noise = tf.random.Generator.from_seed(0)


def with_new_weights(values):
    """Each run starts from other weights, so that the schedules suit no one start."""
    values = dict(values)
    scales = values.pop("scales")
    weights = [scales[index] * noise.normal(v.shape) for index, v in enumerate(variables)]
    return {**values, "initial_weights": weights}


start = {
    "learning_rate": np.full((STEPS, len(variables)), np.exp(-1) / 2),
    "momentum": np.full((STEPS, len(variables)), 0.5),
    "scales": np.full(len(variables), np.exp(-3)),
}
# As in the paper, the loss to lower is the training loss.
descent = kr.descend(
    kr.UnrolledTrainer(model, STEPS, batch_size=200),
    (x, y),
    (x, y),
    start,
    steps=4 if quick else 50,
    optimizer=keras.optimizers.Adam(0.04),
    transform=with_new_weights,
    reseed=True,
)
losses = [run["loss"] for run in descent.history]
print(
    f"Training loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last, {descent.loss:.3f} at best"
)

figure, axes = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
axes[0].plot(losses)
axes[0].set(xlabel="run", ylabel="training loss")
for axis, name in zip(axes[1:], ["learning_rate", "momentum"], strict=True):
    axis.plot(descent.hyperparameters[name][:, ::2], label=[f"layer {n}" for n in range(1, 5)])
    axis.set(xlabel="step", ylabel=name)
axes[1].legend()
figure.savefig("learned_schedules.png")
print("Wrote learned_schedules.png")
