"""`rewind` on models that `fit` trained."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from tests.optimizers.setups import (
    assert_close,
    assert_same,
    batches_of,
    fit,
    model_with,
    ours,
    state_of,
    stock,
)


def everything(model):
    return [v.numpy() for v in [*model.variables, *model.optimizer.variables]]


def there_and_back(model, earlier, later):
    """Trains on both lists, rewinds the later one, and trains on it again."""
    middle = state_of(fit(model, earlier))
    end = state_of(fit(model, later))
    kr.rewind(model, later)
    assert_same(state_of(model), middle)
    assert_same(state_of(fit(model, later)), end)


@pytest.mark.parametrize(
    ("name", "arguments", "compiling"),
    [
        ("adamw", {"global_clipnorm": 0.5}, {}),
        ("nesterov", {"gradient_accumulation_steps": 2}, {}),
        ("momentum", {}, {"steps_per_execution": 3}),
        ("adam", {}, {"jit_compile": True}),
        ("rmsprop-momentum", {}, {"run_eagerly": True}),
    ],
    ids=str,
)
def test_a_model_with_dropout_goes_back_and_trains_on_as_it_did(name, arguments, compiling):
    batches = batches_of(8)
    model = model_with(ours(name, history=10, **arguments), **compiling)
    there_and_back(model, batches[:2], batches[2:])


def test_sample_weights_and_a_short_last_batch():
    batches = [(x, y, np.abs(x[:, 0])) for x, y in batches_of(4)]
    batches[-1] = tuple(part[:3] for part in batches[-1])
    there_and_back(model_with(ours("adam", history=10)), batches, batches)


@pytest.mark.parametrize("cycle", [None, 2])
def test_steps_that_loss_scaling_skipped_or_grew_at(cycle):
    inner = ours("adam", history=10, gradient_accumulation_steps=cycle)
    scaler = keras.optimizers.LossScaleOptimizer(inner, 2.0**17, dynamic_growth_steps=2)
    model, batches = model_with(scaler, dtype="mixed_float16"), batches_of(13)
    scaler.build(model.trainable_variables)
    ends = {}
    for step, batch in enumerate(batches):
        if not any(np.any(a) for a in getattr(inner, "_accumulated_gradients", [])):
            ends[step] = everything(model)
        model.train_on_batch(*batch)
    assert 4 < int(inner._iterations) < 11
    for step in reversed(ends):
        kr.rewind(model, batches[step:])
        assert_same(everything(model), ends[step])
        batches = batches[:step]


def test_an_embedding():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    tokens = keras.Input((3,), dtype="int32")
    hidden = layers.GlobalAveragePooling1D()(layers.Embedding(4, 8)(tokens))
    hidden = layers.LayerNormalization(scale=False)(hidden)
    model = keras.Model(tokens, layers.Dense(2)(hidden))
    model.compile(ours("adam", history=10), "mse")
    batches = [((x[:, :3] * 9).astype("int32") % 4, y) for x, y in batches_of(4)]
    there_and_back(model, batches[:1], batches[1:])


def test_batch_norm_statistics_and_metrics_stay_as_they_are():
    norm = keras.layers.BatchNormalization(center=False, scale=False)
    model, batches = model_with(ours("adam", history=10), middle=[norm]), batches_of(4)
    start = [v.numpy() for v in model.trainable_variables]
    fit(model, batches)
    statistics, metrics = norm.get_weights(), model.get_metrics_result()
    kr.rewind(
        model, tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*batches, strict=True))))
    )
    assert_same(model.trainable_variables, start)
    assert_same(norm.get_weights(), statistics)
    assert model.get_metrics_result() == metrics


def test_it_is_all_or_nothing():
    model, batches = model_with(ours("adam", history=10)), batches_of(12)
    middle = everything(fit(model, batches[:2]))
    end = everything(fit(model, batches[2:]))
    for wrong, message in [
        ([batches[0], *batches[3:]], r"batches\[0\].*not the one"),
        (batches[:1:-1], r"batches\[9\].*not the one"),
        (batches[1:], "history=10"),
        (tf.data.Dataset.from_tensors(batches[0]).repeat(), "more than"),
    ]:
        with pytest.raises(kr.IrreversibleError, match=message):
            kr.rewind(model, wrong)
        assert_same(everything(model), end)
    kr.rewind(model, batches[2:])
    assert_same(everything(model), middle)


@pytest.mark.parametrize("name", ["sgd", "nesterov", "adam"])
def test_a_batch_with_nan_is_undone_with_all_that_followed(name):
    model, batches = model_with(ours(name, history=10)), batches_of(7)
    healthy = everything(fit(model, batches[:3]))
    batches[3][0][0, 0] = np.nan
    assert np.isnan(fit(model, batches[3:]).get_weights()[0]).all()
    kr.rewind(model, batches[3:])
    assert_same(everything(model), healthy)
    kr.rewind(model, batches[:3])


def test_early_stoppings_restore_starts_a_new_history():
    model, batches = model_with(ours("adam", history=10)), batches_of(3)
    stopping = keras.callbacks.EarlyStopping(
        "loss", mode="max", patience=2, restore_best_weights=True
    )
    restored = state_of(fit(model, batches, epochs=3, callbacks=[stopping]))
    with pytest.raises(kr.IrreversibleError, match="changed from outside"):
        kr.rewind(model, batches)
    kr.rewind(fit(model, batches), batches)
    assert_same(state_of(model), restored)


def test_a_callback_can_rewind_during_fit():
    model, batches = model_with(ours("momentum", history=10)), batches_of(5)

    def drop_third(step, logs):
        if step == 2:
            kr.rewind(model, batches[2:3])

    fit(model, batches, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=drop_third)])
    twin = fit(model_with(ours("momentum", history=10)), batches[:2] + batches[3:])
    assert_same(everything(model), everything(twin))


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_without_a_history_a_few_steps_go_back(name):
    model, batches = model_with(ours(name)), batches_of(12)
    middle = state_of(fit(model, batches[:9]))
    fit(model, batches[9:])
    with pytest.raises(kr.IrreversibleError):
        kr.rewind(model, batches[:3])
    kr.rewind(model, batches[9:])
    assert_close(state_of(model), middle, 1e-3)


def test_bad_input_is_refused():
    batches = batches_of(1)
    with pytest.raises(ValueError, match=r"keras_revopt\.optimizers"):
        kr.rewind(model_with(stock("adam")), batches)
    model = model_with(ours("adam"))
    with pytest.raises(kr.IrreversibleError, match="taken none"):
        kr.rewind(model, batches)
    with pytest.raises(ValueError, match=r"pass `\[\(x, y\)\]`"):
        kr.rewind(model, batches[0])


def test_a_gelu_network_rewinds_bit_for_bit():
    middle, batches = [keras.layers.Activation("gelu")], batches_of(6)
    model = model_with(ours("momentum", history=10), middle=middle)
    start = model.get_weights()
    kr.rewind(fit(model, batches), batches)
    assert_same(model.get_weights(), start)


def test_a_wrong_batch_is_detected_where_the_smallest_gradient_is_only_rounding():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(128), keras.layers.BatchNormalization(), keras.layers.Dense(200)]
    model = keras.Sequential([keras.Input((200,)), *layers])
    model.compile(ours("momentum"), "mse")
    batches = [(x, x) for x in np.random.default_rng(0).normal(size=(3, 16, 200))]
    earlier = state_of(fit(model, batches[:2]))
    with pytest.raises(kr.IrreversibleError):
        kr.rewind(fit(model, batches[2:]), batches[:1])
    kr.rewind(model, batches[2:])
    assert_close(state_of(model)[:1], earlier[:1])
