"""Every optimizer, with every argument, against its Keras namesake."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from tests.optimizers.setups import (
    FAMILY,
    Descent,
    assert_close,
    batches_of,
    fit,
    model_with,
    ours,
    sparse_first,
    state_of,
    stock,
)

SCHEDULE = keras.optimizers.schedules.CosineDecay(0.0, 4, warmup_target=0.02, warmup_steps=2)
ARGUMENTS = {
    "defaults": {},
    "schedule": {"learning_rate": SCHEDULE, "weight_decay": 0.3},
    "callable rate": {"learning_rate": lambda: 0.02},
    "weight decay": {"weight_decay": 0.3},
    "clipnorm": {"clipnorm": 0.5},
    "clipvalue": {"clipvalue": 0.3},
    "global_clipnorm": {"global_clipnorm": 0.5},
    "ema": {"use_ema": True, "ema_momentum": 0.8},
    "ema overwrite": {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 2},
    "accumulation": {"gradient_accumulation_steps": 2, "use_ema": True},
    "loss scale": {"loss_scale_factor": 8.0},
}


def train_both(name, histories, arguments=None, prepare=lambda run: None, **descent):
    def state(optimizer):
        run = Descent(optimizer, **descent)
        prepare(run)
        return run.train(4).state()

    expected = state(stock(name, **arguments or {}))
    for history in histories:
        assert_close(state(ours(name, history=history, **arguments or {})), expected)


def histories(name):
    return [None] if name == "amsgrad" else [None, 10]


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("name", FAMILY)
def test_arguments_give_keras_numbers(name, arguments):
    # What Keras does before and after the rule is the same for all, so one history shows it.
    both = name == "adam" or arguments == "schedule"
    train_both(name, histories(name) if both else [None], ARGUMENTS[arguments])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("name", FAMILY)
def test_missing_gradients_and_constraints_give_keras_numbers(name):
    def constrain(run):
        run.variables[0].constraint = keras.constraints.NonNeg()

    def alternate(gradients, step):
        return [*gradients[:3], gradients[3] if step % 2 else None]

    train_both(name, histories(name), {"weight_decay": 0.3}, constrain, alter=alternate)


@pytest.mark.parametrize("name", FAMILY)
def test_sparse_gradients_exclusions_and_float64_give_keras_numbers(name):
    def exclude(run):
        run.optimizer.exclude_from_weight_decay([run.variables[0]], ["bias"])

    train_both(name, [None], alter=sparse_first)
    train_both(name, [None], {"weight_decay": 0.3}, exclude)
    train_both(name, [None], dtype="float64")


def test_a_history_respects_sparse_gradients_and_exclusions():
    train_both("adam", [10], alter=sparse_first)
    train_both(
        "sgd",
        [10],
        {"weight_decay": 0.3},
        lambda run: run.optimizer.exclude_from_weight_decay(var_names=["bias"]),
    )


def test_large_variables_in_a_graph_give_keras_numbers():
    runs = [Descent(o, [(512, 512), (512, 512)]) for o in (ours("adamw"), stock("adamw"))]
    for run in runs:
        run.optimizer.build(run.variables)
        apply = tf.function(run.optimizer.apply, autograph=False)
        for step in range(3):
            apply(run.gradients(step))
    assert_close(*(run.state() for run in runs))


def test_weight_decay_can_be_switched_on_later():
    runs = [Descent(o).train(2) for o in (ours("momentum", history=10), stock("momentum"))]
    for run in runs:
        run.optimizer.weight_decay = 0.5
    assert_close(*(run.train(3).state() for run in runs))


@pytest.mark.parametrize(
    ("name", "history", "compiling"),
    [
        ("momentum", None, {"jit_compile": True}),
        ("adamw", None, {"steps_per_execution": 4}),
        ("centered-momentum", None, {"run_eagerly": True}),
        ("adam", 10, {"steps_per_execution": 4}),
        ("rmsprop", 10, {"dtype": "mixed_float16"}),
        ("adam", None, {"dtype": "mixed_bfloat16"}),
    ],
    ids=str,
)
def test_fit_gives_keras_numbers_with_a_frozen_layer(name, history, compiling):
    states = []
    for optimizer in (ours(name, history=history), stock(name)):
        if compiling.get("dtype") == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0**18)
        frozen = keras.layers.Dense(8, trainable=False, kernel_initializer="identity")
        model = fit(model_with(optimizer, middle=[frozen], **compiling), batches_of(6))
        states.append([*state_of(model), *frozen.get_weights()])
    assert_close(*states, tolerance=1e-2 if "dtype" in compiling else 1e-5)


@pytest.mark.parametrize(("name", "history"), [("adamw", None), ("momentum", 10)])
def test_mirrored_training_gives_keras_numbers_and_rewinds(name, history, mirrored):
    strategy, batches = mirrored, batches_of(4)
    with strategy.scope():
        model, twin = model_with(ours(name, history=history)), model_with(stock(name))
    earlier = state_of(fit(model, batches[:2]))
    assert_close(state_of(fit(model, batches[2:])), state_of(fit(twin, batches)))
    kr.rewind(model, batches[2:])
    assert_close(state_of(model), earlier, tolerance=0 if history else 1e-4)
    for variable in model.trainable_variables:
        np.testing.assert_array_equal(*(copy.numpy() for copy in variable.value.values))


@pytest.mark.parametrize("name", FAMILY)
def test_signature_and_config_are_the_namesakes(name):
    optimizer, namesake = ours(name, name="o"), stock(name, name="o")
    assert isinstance(optimizer, type(namesake))
    assert optimizer.get_config() == {**namesake.get_config(), "history": None}
    parameters = dict(inspect.signature(type(optimizer)).parameters)
    assert parameters.pop("history").default is None
    assert parameters == dict(inspect.signature(type(namesake)).parameters)
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert type(copy) is type(optimizer)
    assert copy.get_config() == optimizer.get_config()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        *(("adam", {"history": h}, "positive integer") for h in (0, -1, 2.5, True, "all")),
        ("amsgrad", {"history": 5}, "running maximum"),
        ("sgd", {"momentum": 1.5}, "momentum"),
        ("adam", {"histroy": 5}, "not recognized"),
        ("adam", {"clipnorm": 1.0, "clipvalue": 1.0}, "Only one of"),
        ("adamw", {"weight_decay": None}, "weight_decay"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        ours(name, **arguments)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_a_history_too_large_for_memory_is_refused_before_it_is_allocated(name):
    with pytest.raises(ValueError, match="Choose a shorter one"):
        Descent(ours(name, history=10**12)).train(1)
