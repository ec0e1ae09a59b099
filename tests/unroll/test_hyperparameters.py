"""Any optimizer and any hyperparameter."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers as stock

import keras_revopt as kr
from tests.unroll.references import (
    check_against_fit,
    check_by_differences,
    distance,
    float64,
    regression,
    small_net,
)

DATA, VALIDATION = regression(), regression(seed=1)
ADAM = {"learning_rate": 0.02, "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3}
RMSPROP = {"learning_rate": 0.02, "rho": 0.8, "epsilon": 1e-3}
OURS = kr.optimizers

# Each row: the class, the arguments to differentiate, its other arguments, the strategy.
CASES = {
    "sgd": (OURS.SGD, {"learning_rate": 0.1, "clipvalue": 0.05}, {}, "checkpointed"),
    "momentum": (
        stock.SGD,
        {"learning_rate": 0.1, "momentum": 0.4, "weight_decay": 0.2, "clipnorm": 0.2},
        {},
        "reversible",
    ),
    "nesterov": (
        stock.SGD,
        {"learning_rate": 0.1, "momentum": 0.8, "ema_momentum": 0.7},
        {"nesterov": True, "use_ema": True, "ema_overwrite_frequency": 4},
        "stored",
    ),
    "adamw": (OURS.AdamW, {**ADAM, "weight_decay": 0.3, "global_clipnorm": 0.3}, {}, "reversible"),
    "amsgrad": (stock.Adam, ADAM, {"amsgrad": True, "gradient_accumulation_steps": 2}, "stored"),
    "rmsprop": (stock.RMSprop, RMSPROP, {}, "stored"),
    "centered": (OURS.RMSprop, {**RMSPROP, "momentum": 0.5}, {"centered": True}, "reversible"),
}


@pytest.mark.parametrize("case", CASES)
def test_every_argument_of_an_optimizer(case):
    kind, values, others, strategy = CASES[case]
    with float64():
        optimizer = kind(**values, **others)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model = small_net(optimizer, bias_initializer="ones")
        # Only the reversal needs XLA, and a plain graph is ready sooner.
        jit = strategy == "reversible"
        trainer = kr.UnrolledTrainer(model, 18, 8, False, strategy=strategy, jit_compile=jit)
        result = check_by_differences(trainer, DATA, VALIDATION, values, step=1e-6)
        check_against_fit(model, result.state, DATA, 8, 6)
    assert result.strategy == strategy


def test_tables_initial_weights_data_and_the_users_own_losses():
    def loss(y, prediction, smoothing, step):
        targets = y * (1 - smoothing) + smoothing / 2
        return (
            tf.nn.softmax_cross_entropy_with_logits(targets, prediction)
            * tf.cast(step + 1, y.dtype)
            / 9
        )

    def penalty(weights, l2):
        return [strength * weight**2 for strength, weight in zip(l2, weights, strict=True)]

    rng = np.random.default_rng(0)
    x, y = DATA[0].astype(float), np.eye(2)[1 * (DATA[1][:, 0] > 0)]
    with float64():
        model = small_net(stock.SGD(0.1), bias_initializer="ones")
        values = {
            "learning_rate": rng.uniform(0.05, 0.2, (14, 4)),
            "momentum": rng.uniform(0.1, 0.9, (14, 4)),
            "weight_decay": rng.uniform(0.1, 0.2, (1, 4)),
            "smoothing": 0.1,
            "l2": [rng.uniform(0, 0.1, weight.shape) for weight in model.get_weights()],
            "initial_weights": [weight + 0.1 for weight in model.get_weights()],
            "sample_weight": rng.uniform(0.5, 1.5, 24),
            "x": x,
            "y": y,
        }
        trainer = kr.UnrolledTrainer(
            model, 14, 5, strategy="reversible", loss=loss, penalty=penalty
        )
        result = check_by_differences(trainer, (x, y), VALIDATION, values)
    assert result.strategy == "reversible"
    shapes = tf.nest.map_structure(np.shape, values)
    assert tf.nest.map_structure(np.shape, result.gradients) == shapes


def test_a_schedule_a_constraint_weights_and_a_short_last_batch_match_fit():
    schedule = stock.schedules.CosineDecay(0.01, 9, warmup_target=0.1, warmup_steps=3)
    model = small_net(stock.SGD(schedule, 0.9), kernel_constraint=keras.constraints.MaxNorm(0.7))
    data = (*DATA, np.linspace(0, 2, 24))
    trainer = kr.UnrolledTrainer(model, epochs=4, batch_size=10, shuffle=False)
    state = trainer.train(*DATA, sample_weight=data[2])
    loss = trainer.evaluate(state, *data)
    check_against_fit(model, state, data, 10, 4)
    expected = model.evaluate(*DATA, 10, verbose=0, sample_weight=data[2])
    np.testing.assert_allclose(loss, expected, rtol=1e-5)


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipped_sparse_gradients_match_fit(clip):
    data = np.random.default_rng(0).integers(3, size=(8, 2)), DATA[1][:8]
    model = keras.Sequential(
        [keras.Input((2,), dtype="int32"), keras.layers.Embedding(4, 1), keras.layers.Flatten()]
    )
    model.compile(stock.Adam(0.1, epsilon=0.01, **{clip: 0.05}), "mse")
    state = kr.UnrolledTrainer(model, 4, 4, shuffle=False, jit_compile=False).train(*data)
    check_against_fit(model, state, data, 4, 2, tolerance=1e-4)


def test_a_dead_unit_under_adam_leaves_hypergradients_finite():
    dead = keras.layers.Dense(3, "relu", bias_initializer=keras.initializers.Constant(-50.0))
    model = small_net(stock.Adam(global_clipnorm=1.0), middle=[dead])
    values = {"beta_2": 0.99, "epsilon": 1e-7, "initial_weights": model.get_weights()}
    result = kr.UnrolledTrainer(model, 6, 8, jit_compile=False).hypergradients(DATA, DATA, values)
    assert all(np.isfinite(gradient).all() for gradient in tf.nest.flatten(result.gradients))
    assert np.any(result.gradients["initial_weights"][-1])


def test_several_metrics_each_have_their_own_gradient():
    trainer = kr.UnrolledTrainer(small_net(), 9, 8, jit_compile=False)
    metrics = {"absolute": "mae", "doubled": lambda y, p: 2 * tf.square(y - p)}
    result = trainer.hypergradients(DATA, VALIDATION, {"learning_rate": 0.05}, metrics=metrics)
    assert (
        distance(result.metrics["doubled"].gradients, 2 * result.gradients["learning_rate"]) < 1e-5
    )
    up, down = (
        trainer.evaluate(trainer.train(*DATA, {"learning_rate": rate}), *VALIDATION, metric="mae")
        for rate in (0.0501, 0.0499)
    )
    assert distance(result.metrics["absolute"].gradients, (up - down) / 2e-4) < 1e-2
