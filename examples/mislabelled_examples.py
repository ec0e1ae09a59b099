"""Finds mislabelled examples: those whose weight a clean validation set pushes towards zero."""

import keras
import matplotlib.pyplot as plt
import mnist
import numpy as np

import keras_revopt as kr

quick, x, y = mnist.load(__doc__)
half, most = len(x) // 2, len(x) * 7 // 10
validation, test = (x[half:most], y[half:most]), (x[most:], y[most:])
rng = np.random.default_rng(0)
wrong = rng.random(half) < 0.3
training = x[:half], np.where(wrong, (y[:half] + rng.integers(1, 10, half)) % 10, y[:half])

model = mnist.classifier(x.shape[1], [], keras.optimizers.SGD(0.1, momentum=0.9))
trainer = kr.UnrolledTrainer(model, epochs=8, batch_size=100)
start = {"sample_weight": np.full(half, 0.5)}
descent = kr.descend(
    trainer,
    training,
    validation,
    start,
    steps=6 if quick else 20,
    # Not Adam, which would move an example that hardly matters as far as one that does harm.
    optimizer=keras.optimizers.SGD(2.0 * half),
    coordinates={"sample_weight": "logit"},
)
weights = descent.hyperparameters["sample_weight"]
suspects = np.argsort(weights)[: wrong.sum()]
print(f"Of the {len(suspects)} lowest weights, {wrong[suspects].mean():.1%} have wrong labels")
for name, state in [("equal", trainer.train(*training, start)), ("learned", descent.state)]:
    print(f"With {name} weights: test accuracy {mnist.accuracy(trainer, state, *test):.1%}")

figure, axis = plt.subplots(figsize=(6, 3.2), layout="constrained")
axis.hist([weights[~wrong], weights[wrong]], 20, label=["true label", "wrong label"])
axis.set(xlabel="learned weight", ylabel="examples")
axis.legend()
figure.savefig("mislabelled_examples.png")
print("Wrote mislabelled_examples.png")
