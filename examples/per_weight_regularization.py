"""Learns an L2 penalty for each weight of a linear classifier that has too few examples."""

import keras
import matplotlib.pyplot as plt
import mnist
import numpy as np
import tensorflow as tf

import keras_revopt as kr

quick, x, y = mnist.load(__doc__)
few, half = len(x) // 20, len(x) // 2
training, validation, test = (x[:few], y[:few]), (x[few:half], y[few:half]), (x[half:], y[half:])


def penalty(weights, l2):
    return tf.reduce_sum(l2 * weights[0] ** 2)


model = mnist.classifier(x.shape[1], [], keras.optimizers.SGD(0.1, momentum=0.9))
trainer = kr.UnrolledTrainer(model, steps=200, batch_size=100, penalty=penalty)
options = {"steps": 4 if quick else 30, "optimizer": keras.optimizers.Adam(0.2)}
shared = kr.descend(trainer, training, validation, {"l2": 1e-3}, **options)
start = np.full((x.shape[1], 10), shared.hyperparameters["l2"])
each = kr.descend(trainer, training, validation, {"l2": start}, **options)
for name, descent in [("The best single penalty", shared), ("A penalty per weight", each)]:
    loss, accuracy = (
        trainer.evaluate(descent.state, *test),
        mnist.accuracy(trainer, descent.state, *test),
    )
    print(f"{name}: test loss {loss:.3f}, test accuracy {accuracy:.1%}")

figure, axes = plt.subplots(1, 10, figsize=(12, 1.7), layout="constrained")
mnist.show_images(axes, np.log(each.hyperparameters["l2"]).T)
figure.suptitle("The penalty on each pixel's weight, for the digits 0 to 9 (lighter is stronger)")
figure.savefig("per_weight_regularization.png")
print("Wrote per_weight_regularization.png")
