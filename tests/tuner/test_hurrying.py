import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from keras_revopt.tuner import hurrying

X = np.random.default_rng(0).normal(size=(70, 3))
Y = (X[:, 0] > 0).astype("int64")
FIT = {"x": X, "y": Y, "validation_data": (X, Y), "batch_size": 4, "epochs": 2, "verbose": 0}


def build(hp, *extra):
    keras.utils.set_random_seed(0)
    layers = [*extra, keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def search(directory, monkeypatch, build, **fit):
    monkeypatch.setattr(hurrying, "WORTH_A_LOOP", 1)
    models = []
    tuner = kr.BayesianTuner(
        lambda hp: models.append(build(hp)) or models[-1], "val_loss", 1, directory=directory
    )
    tuner.search(**FIT | fit)
    return tuner.study.best(), [model.steps_per_execution for model in models[1:]]


def test_a_hurried_trial_has_the_numbers_of_a_stock_fit(tmp_path, monkeypatch):
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch))]
    trial, loops = search(tmp_path, monkeypatch, build, callbacks=callbacks, shuffle=False)
    history = build(None).fit(**FIT, callbacks=callbacks, shuffle=False).history
    assert loops == [32]
    assert [m["val_loss"] for _, m in trial.curve] == pytest.approx(history["val_loss"], rel=1e-6)


def test_a_model_that_cannot_be_hurried_is_fitted_the_usual_way(tmp_path, monkeypatch):
    class NeedsItsBatchSize(keras.layers.Layer):
        def call(self, x, training=False):
            return x * (x.shape[0] / 70) if training else x

        def compute_output_shape(self, shape):
            return shape

    trial, loops = search(
        tmp_path, monkeypatch, lambda hp: build(hp, NeedsItsBatchSize()), batch_size=100
    )
    assert len(trial.curve) == 2 and loops[-1] == 1 and len(loops) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"callbacks": [keras.callbacks.TerminateOnNaN()]},
        {"callbacks": [keras.callbacks.LambdaCallback(on_train_batch_end=print)]},
        {"callbacks": [type("Own", (keras.callbacks.Callback,), {"__module__": "user"})()]},
        {"steps_per_epoch": 3},
        {"x": iter([(X, Y)])},
        {"validation_data": tf.data.Dataset.from_tensors((X, Y))},
        {"verbose": 2},
    ],
)
def test_a_fit_whose_batches_matter_is_left_alone(change):
    model = build(None)
    assert hurrying.is_plain(model, FIT) and not hurrying.is_plain(model, FIT | change)
