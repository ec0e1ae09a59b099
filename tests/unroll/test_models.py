"""Any model: the run matches `fit`, and its derivative matches finite differences."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_revopt as kr
from keras_revopt.unroll.vetting import Mode
from tests.unroll.references import (
    check_against_fit,
    check_by_differences,
    distance,
    float64,
    regression,
    small_net,
)

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(8, 16, 16, 2)), RNG.integers(3, size=8)
TOKENS = RNG.integers(1, 7, (8, 5)) * (np.arange(5) < RNG.integers(2, 6, (8, 1))), IMAGES[1]
CLASSES = "sparse_categorical_crossentropy"


def classifier(data, *body):
    dtype = "int32" if data is TOKENS else None
    start = keras.Input(data[0].shape[1:], dtype=dtype)
    return keras.Sequential([start, *body, layers.Dense(3, "softmax")]), CLASSES, data


def convolutions():
    return classifier(
        IMAGES,
        layers.RandomFlip(),
        layers.GaussianNoise(0.1),
        layers.Conv2D(3, 3, padding="same", use_bias=False),
        layers.BatchNormalization(momentum=0.6),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.MaxPooling2D(3, 2, padding="same"),
        layers.Conv2DTranspose(2, 2, activation="tanh"),
        layers.AveragePooling2D(2),
        layers.Flatten(),
        layers.Dropout(0.3),
    )


def uncompilable():
    return classifier(
        IMAGES,
        layers.SeparableConv2D(2, 3, strides=2, activation="gelu"),
        layers.UpSampling2D(interpolation="nearest"),
        layers.GlobalMaxPooling2D(),
    )


def recurrent():
    return classifier(
        TOKENS,
        layers.Embedding(7, 3, mask_zero=True, embeddings_initializer="he_normal"),
        layers.LSTM(3, return_sequences=True, dropout=0.2),
        layers.GRU(3),
    )


def attention():
    tokens = keras.Input((5,), dtype="int32")
    embedded = layers.Embedding(7, 4, mask_zero=True, embeddings_initializer="he_normal")(tokens)
    attended = layers.MultiHeadAttention(2, 2, dropout=0.1)(embedded, embedded)
    pooled = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(embedded + attended))
    return keras.Model(tokens, layers.Dense(3, "softmax")(pooled)), CLASSES, TOKENS


class TwoWay(keras.Model):
    """Several inputs and outputs, every kind of penalty, a frozen layer and an unused one."""

    def __init__(self):
        super().__init__()
        self.frozen = layers.Dense(4, trainable=False)
        self.hidden = layers.Dense(4, "silu", kernel_regularizer="l2", activity_regularizer="l2")
        self.heads = [layers.Dense(2), layers.Dense(1, "sigmoid")]

    def call(self, inputs):
        hidden = self.frozen(self.hidden(inputs["left"]) * inputs["right"])
        self.add_loss(0.1 * keras.ops.mean(keras.ops.stop_gradient(hidden) * hidden))
        return [head(hidden) for head in self.heads]


def subclassed():
    x, y = regression(8)
    x, model = {"left": x, "right": x[::-1]}, TwoWay()
    model(x)
    return model, ["huber", "binary_crossentropy"], (x, [y, 1.0 * (y[:, :1] > 0)])


@pytest.mark.parametrize(
    ("build", "mode", "strategy"),
    [
        (convolutions, Mode.STEP, "auto"),
        (uncompilable, Mode.PLAIN, "auto"),
        (recurrent, Mode.LOOP, "reversible"),
        (attention, Mode.LOOP, "reversible"),
        (subclassed, Mode.LOOP, "auto"),
    ],
)
def test_a_model_trains_as_in_fit_and_is_differentiated_right(build, mode, strategy):
    keras.utils.set_random_seed(1)
    with float64():
        model, loss, data = build()
        model.compile(keras.optimizers.Adam(0.03125, 0.75, 0.875), loss)
        trainer = kr.UnrolledTrainer(model, 6, 4, shuffle=False, strategy=strategy)
        result = check_by_differences(trainer, data, data, {"learning_rate": np.full(6, 0.03125)})
        check_against_fit(model, result.state, data, 4, 3)
    assert result.strategy == ("stored" if strategy == "auto" else strategy)
    (runner,) = trainer._unrolling._runners.values()
    assert runner.step.mode is mode


def test_pooling_and_resizing_in_float32_under_xla():
    # Resizing computes in float32 whatever the model's dtype, hence the coarse step.
    keras.utils.set_random_seed(0)
    model, loss, data = classifier(
        IMAGES,
        layers.Conv2D(3, 3, padding="same", activation="tanh"),
        layers.MaxPooling2D(),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.Activation("tanh"),
        layers.Flatten(),
    )
    model.compile(keras.optimizers.SGD(0.02), loss)
    values = {"learning_rate": np.full(4, 0.02), "initial_weights": model.get_weights()}
    compiled, plain = (
        kr.UnrolledTrainer(model, 4, 4, jit_compile=jit).hypergradients(data, data, values)
        for jit in (True, False)
    )
    assert distance(compiled.gradients, plain.gradients) < 1e-4
    # The rate of the last step but one acts through a Hessian, and moves few maxima.
    trainer = kr.UnrolledTrainer(model, 2, 4, jit_compile=False)
    check_by_differences(trainer, data, data, {"learning_rate": 0.02}, step=1e-3, tolerance=2e-2)


def test_augmentation_that_xla_cannot_compile_runs_as_in_fit():
    body = layers.RandomRotation(0.1), layers.RandomTranslation(0.1, 0.1), layers.Flatten()
    model, loss, data = classifier(IMAGES, *body)
    model.compile(keras.optimizers.SGD(0.02, 0.9), loss)
    trainer = kr.UnrolledTrainer(model, 4, 4, shuffle=False)
    values = {"learning_rate": 0.02}
    result = check_by_differences(trainer, data, data, values, step=1e-2, tolerance=1e-2)
    check_against_fit(model, result.state, data, 4, 2)


def test_mixed_precision_runs_in_float32_and_leaves_the_policy():
    data, expected = regression(), small_net()
    keras.config.set_dtype_policy("mixed_float16")
    try:
        mixed = small_net()
    finally:
        keras.config.set_dtype_policy("float32")
    found, wanted = (
        kr.UnrolledTrainer(model, 9, 8, jit_compile=False).hypergradients(
            data, data, {"momentum": 0.9}
        )
        for model in (mixed, expected)
    )
    assert distance(found.gradients, wanted.gradients) < 1e-6
    assert mixed.layers[0].compute_dtype == "float16"


def test_state_that_training_reads_is_recomputed_and_differentiated():
    class Running(layers.Layer):
        def build(self, shape):
            self.mean = self.add_weight(shape[1:], "zeros", trainable=False)

        def call(self, inputs, training=False):
            outputs = inputs - self.mean + 0.1 * keras.random.normal(inputs.shape[1:], seed=1)
            if training:
                self.mean.assign(0.5 * self.mean + 0.5 * keras.ops.mean(inputs, 0))
            return outputs

    data = regression()
    with float64():
        model = small_net(middle=[Running()])
        check_by_differences(kr.UnrolledTrainer(model, 6, 8), data, data, {"learning_rate": 0.1})
        with pytest.raises(ValueError, match="reads and overwrites"):
            kr.UnrolledTrainer(model, 6, 8, strategy="reversible").train(*data)


def test_a_model_that_draws_in_inference_validates_as_in_keras():
    class Noisy(layers.GaussianNoise):
        def call(self, inputs):
            outputs = super().call(inputs, training=True)
            self.add_loss(keras.ops.mean(outputs**2))
            return outputs

    model = keras.Sequential([keras.Input((4,)), layers.Dense(2), Noisy(1.0)])
    x, _ = regression()
    model.compile("sgd")
    trainer = kr.UnrolledTrainer(model, 2, 4, jit_compile=False)
    state = trainer.train(x)
    state.apply_to(model)
    found = [
        trainer.evaluate(state, d) for d in (x, tf.data.Dataset.from_tensor_slices(x).batch(4))
    ]
    np.testing.assert_allclose(found, model.evaluate(x, batch_size=4, verbose=0), rtol=1e-5)


@tf.custom_gradient
def cube_without_curvature(x):
    slope = tf.raw_ops.Bitcast(input=tf.bitcast(3 * x**2, tf.int32), type=tf.float32)
    return x**3, lambda upstream: upstream * slope


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (cube_without_curvature, "disagree with finite differences"),
        (lambda x: x + tf.random.normal(tf.shape(x)), "stateful operation"),
        (lambda x: tf.raw_ops.PreventGradient(input=x), "PreventGradient"),
    ],
)
def test_what_cannot_be_made_right_is_refused_by_name(function, message):
    model = small_net(middle=[layers.Lambda(function, name="odd_one")])
    with pytest.raises(ValueError, match=f"layer 'odd_one'.*{message}"):
        kr.UnrolledTrainer(model, 3, 8).train(*regression())


def test_a_token_or_label_out_of_range_is_refused():
    model, loss, (x, y) = classifier(TOKENS, layers.Embedding(7, 2, name="words"), layers.Flatten())
    model.compile("sgd", loss)
    trainer = kr.UnrolledTrainer(model, 2, 4)
    with pytest.raises(ValueError, match=r"layer 'words'.*0 to 6\. Received: 7"):
        trainer.train(np.where(x == 3, 7, x), y)
    with pytest.raises(ValueError, match=r"the loss.*0 to 2\. Received: -1"):
        trainer.train(tf.data.Dataset.from_tensor_slices((x, y - 1)).batch(4))
    state = trainer.train(x, y)
    with pytest.raises(ValueError, match=r"the loss.*0 to 2\. Received: 5"):
        trainer.evaluate(state, x, y * 0 + 5)
    with pytest.raises(ValueError, match=r"layer 'words'.*0 to 6\. Received: 7"):
        trainer.evaluate(state, np.where(x == 3, 7, x), y)


def test_compiled_validation_gives_what_keras_does():
    start = keras.Input((3, 2))
    model = keras.Model(start, layers.MultiHeadAttention(1, 2)(start, start))
    model.compile("sgd", "mse")
    x, y = tf.constant(RNG.normal(size=(2, 35, 3, 2)), tf.float32)
    trainer = kr.UnrolledTrainer(model, 1, 2)
    state = trainer.train(x[:2], y[:2])
    state.apply_to(model)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, state.weights])
        found, expected = trainer.evaluate(state, x, y), tf.reduce_mean((model(x) - y) ** 2)
    assert [key[-1] for key in trainer._unrolling._evaluator._traces] == [True, False]
    slopes = tape.gradient(expected, [x, model.trainable_variables])
    assert distance([found, tape.gradient(found, [x, state.weights])], [expected, slopes]) < 1e-5


def test_a_layer_that_assigns_its_kernel_is_refused():
    model = small_net(middle=[layers.SpectralNormalization(layers.Dense(3, name="bounded"))])
    with pytest.raises(ValueError, match="bounded/kernel"):
        kr.UnrolledTrainer(model, 3, 8).train(*regression())


def test_tensorflow_still_drops_the_second_derivatives_that_are_replaced():
    labels, images = tf.constant([[0.3, 0.7]]), tf.ones([1, 2, 2, 1])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([labels, images])
        logits = tf.constant([[1.0, 2.0]])
        tape.watch(logits)
        slope = tape.gradient(tf.nn.softmax_cross_entropy_with_logits(labels, logits), logits)
        resized = tape.gradient(tf.image.resize(images, (4, 4)) ** 2, images)
    assert not np.any(tape.gradient(slope, labels, unconnected_gradients="zero"))
    assert tape.gradient(resized, images) is None
