"""Distils a data set into ten images: those that train the best classifier."""

import keras
import matplotlib.pyplot as plt
import mnist
import numpy as np

import keras_revopt as kr

quick, x, y = mnist.load(__doc__)
half, labels = len(x) // 2, np.arange(10)
validation, test = (x[:half], y[:half]), (x[half:], y[half:])

model = mnist.classifier(x.shape[1], [], keras.optimizers.SGD(0.3, momentum=0.9))
model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
trainer = kr.UnrolledTrainer(model, steps=30, batch_size=500)
real = np.stack([x[y == label][0] for label in labels])
descent = kr.descend(
    trainer,
    (real, labels),
    validation,
    {"x": np.stack([x[:half][y[:half] == label].mean(0) for label in labels])},
    steps=10 if quick else 100,
    optimizer=keras.optimizers.Adam(0.01),
)
for name, state in [("real", trainer.train(real, labels)), ("distilled", descent.state)]:
    print(
        f"Trained on ten {name} images: test accuracy {mnist.accuracy(trainer, state, *test):.1%}"
    )

figure, axes = plt.subplots(1, 10, figsize=(12, 1.4), layout="constrained")
mnist.show_images(axes, descent.hyperparameters["x"])
figure.savefig("distillation.png")
print("Wrote distillation.png")
