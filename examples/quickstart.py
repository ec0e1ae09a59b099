"""Tunes a classifier of scikit-learn's digits with hypergradients, trains it and exports it."""

import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow's notes on the hardware

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_revopt as kr

EPOCHS, BATCH = 10, 50

digits = load_digits()
images = (digits.data / 16).astype("float32")
x, x_test, y, y_test = train_test_split(images, digits.target, test_size=397, random_state=0)
x, x_val, y, y_val = train_test_split(x, y, test_size=400, random_state=0)


def classifier(optimizer, activation="relu"):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((64,)), keras.layers.Dense(64, activation), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build_model(hp):
    """The discrete choices, as for any keras-tuner search."""
    return classifier(keras.optimizers.SGD(momentum=0.9), hp.Choice("activation", ["relu", "tanh"]))


def training(hp, steps):
    """Each trial reports the derivative of its validation loss for every float here."""
    final_share = hp.Float("final_share", 0.01, 1.0, sampling="log")
    rate = hp.Float("rate", 1e-3, 1.0, sampling="log")
    return {
        "learning_rate": rate * final_share ** tf.linspace(0.0, 1.0, steps),
        "momentum": 1 - hp.Float("friction", 0.03, 0.9, sampling="log"),
        "weight_decay": hp.Float("weight_decay", 1e-5, 0.1, sampling="log"),
    }


def accuracy(scores):
    return (scores.numpy().argmax(1) == y_test).mean()


untuned = classifier(keras.optimizers.SGD(momentum=0.9))
untuned.fit(x, y, BATCH, EPOCHS, verbose=0)

print("1. Searching with keras-tuner and hypergradients")
with tempfile.TemporaryDirectory() as directory:
    tuner = kr.HypergradientTuner(
        build_model,
        training,
        epochs=EPOCHS,
        batch_size=BATCH,
        shuffle=False,
        max_trials=15,
        seed=0,
        directory=directory,
    )
    tuner.search(x, y, validation_data=(x_val, y_val))
    choices, best = tuner.get_best_hyperparameters()[0], tuner.get_best_training()

print("2. Improving the learning rate of each step")
trainer = kr.UnrolledTrainer(build_model(choices), epochs=EPOCHS, batch_size=BATCH, shuffle=False)
descent = kr.descend(
    trainer,
    (x, y),
    (x_val, y_val),
    {"learning_rate": best["learning_rate"]},
    steps=10,
    optimizer=keras.optimizers.Adam(0.02),
    transform=lambda rates: {**best, **rates},
)
print(f"Validation loss: {descent.history[0]['loss']:.3f} -> {descent.loss:.3f}")

print("3. Training with compile and fit, and exporting to digits_model/")
optimizer = kr.optimizers.SGD(
    descent.schedule(), float(best["momentum"]), weight_decay=float(best["weight_decay"])
)
model = classifier(optimizer, choices["activation"])
model.fit(x, y, BATCH, EPOCHS, shuffle=False, verbose=0)
model.export("digits_model", verbose=False)
reloaded = tf.saved_model.load("digits_model")

print(f"Test accuracy before tuning: {accuracy(untuned(x_test)):.1%}")
print(f"Test accuracy after tuning:  {accuracy(reloaded.serve(x_test)):.1%}")
