"""`inverse` with a history: bit for bit, or a refusal that changes nothing."""

import gc
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from tests.optimizers.setups import (
    REVERSIBLE,
    Descent,
    assert_close,
    assert_same,
    ours,
    sparse_first,
    stock,
)


def undo_exactly(run, steps):
    for _ in range(steps):
        expected = run.undo()
        assert_same(run.state(), expected)


def assert_refused(run, message, gradient_fn=None):
    state, steps = run.state(), run.optimizer.undoable_steps()
    with pytest.raises(kr.IrreversibleError, match=message):
        run.optimizer.inverse(gradient_fn) if gradient_fn else run.undo()
    assert_same(run.state(), state)
    assert run.optimizer.undoable_steps() == steps


def spike(factor, at):
    return lambda gradients, step: [g * factor if step == at else g for g in gradients]


@pytest.mark.parametrize("name", REVERSIBLE)
def test_each_step_undoes_and_a_wrong_gradient_does_not(name):
    run = Descent(ours(name, history=10, weight_decay=0.1)).train(6)
    end = run.state()
    for steps in (5, 1):  # The first step is checked in a way of its own.
        assert_refused(run, "not the one that this step took", lambda: run.gradients(99))
        undo_exactly(run, steps)
    assert_refused(run, "taken none")
    assert_same(run.train(6).state(), end)


def test_the_last_steps_undo_however_often_the_rings_have_wrapped():
    name, decays = "adam", {"beta_1": 0.0, "beta_2": 0.2}
    run = Descent(ours(name, history=12, **decays)).train(70)
    assert_close(run.state(), Descent(stock(name, **decays)).train(70).state(), 1e-4)
    undo_exactly(run, 5)
    assert run.train(2).optimizer.undoable_steps() == 9
    undo_exactly(run, 9)
    assert_refused(run, "history=12")


def test_the_stack_is_within_a_tenth_of_the_information_lost():
    for name, bits in (("momentum", -math.log2(0.9)), ("adam", -math.log2(0.9 * 0.999))):
        optimizer = ours(name, history=10_000)
        optimizer.build([keras.Variable(np.zeros((32, 32), "float32"))])
        assert 1 <= 8 * optimizer.history_bytes()["stack"] / 1024 / 10_000 / bits <= 1.1


@pytest.mark.parametrize(
    "arguments",
    [
        {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)},
        {"clipnorm": 0.5},
        {"global_clipnorm": 0.5, "loss_scale_factor": 3.0},
        {"use_ema": True, "ema_momentum": 0.5},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_arguments_undo_exactly(arguments):
    undo_exactly(Descent(ours("adam", history=10, **arguments)).train(4), 4)


def test_a_changed_learning_rate_goes_back_too():
    run = Descent(ours("momentum", history=10)).train(2)
    run.optimizer.learning_rate = 0.5
    undo_exactly(run.train(2), 4)


def test_accumulated_gradients_undo_together():
    run = Descent(ours("adam", history=10, gradient_accumulation_steps=2, use_ema=True)).train(5)
    undo_exactly(run, 1)
    assert_refused(run, "a function for each")
    run.optimizer.inverse([lambda: run.gradients(3), lambda: run.gradients(4)])
    assert_same(run.state(), run.states[2])


def test_sparse_gradients_undo_exactly():
    undo_exactly(Descent(ours("adam", history=10), alter=sparse_first).train(4), 4)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_steps_that_move_different_variables_undo_exactly():
    def some(gradients, step):
        return [g if step % (i + 1) == 0 else None for i, g in enumerate(gradients)]

    run = Descent(ours("momentum", history=40, momentum=0.2), alter=some)
    run.variables[3].assign([1e-12, 1.0])  # Finer than its register, and first moved at step 4.
    twin = Descent(stock("momentum", momentum=0.2), alter=some)
    twin.variables[3].assign([1e-12, 1.0])
    assert_close(run.train(40).state(), twin.train(40).state())
    undo_exactly(run, 40)


def test_large_scalar_and_empty_float64_variables_undo_exactly():
    shapes = [(201, 201), (), (0, 3)]
    run = Descent(ours("momentum", history=3), shapes, "float64").train(3)
    assert_close(run.state(), Descent(stock("momentum"), shapes, "float64").train(3).state(), 1e-6)
    undo_exactly(run, 3)


@pytest.mark.parametrize("name", ["sgd", "adam"])
@pytest.mark.parametrize("whose", ["weight", "slot"])
def test_a_change_from_outside_is_respected_and_starts_a_new_history(name, whose):
    name = "momentum" if (name, whose) == ("sgd", "slot") else name
    run, twin = Descent(ours(name, history=10)).train(3), Descent(stock(name)).train(3)
    for one in (run, twin):
        variable = one.variables[1] if whose == "weight" else one.optimizer.variables[2]
        variable.assign(variable.numpy()[::-1])
    assert_refused(run, "changed from outside")
    assert_close(run.train(2).state(), twin.train(2).state())
    undo_exactly(run, 2)
    assert_refused(run, "history starts after it")


def test_a_change_of_one_bit_is_noticed():
    run = Descent(ours("adam", history=10)).train(2)
    weights = run.variables[0].numpy()
    weights[2, 5] = np.nextafter(weights[2, 5], np.float32(9))
    run.variables[0].assign(weights)
    assert run.optimizer.undoable_steps() == 0


@pytest.mark.parametrize("name", ["momentum", "adam", "rmsprop"])
@pytest.mark.parametrize("factor", [1e-20, 0.0, 1e6])
def test_a_spike_or_a_lull_trains_as_keras_does_and_undoes(name, factor):
    run = Descent(ours(name, history=10), alter=spike(factor, 3)).train(4)
    assert_close(run.state(), Descent(stock(name), alter=spike(factor, 3)).train(4).state(), 1e-2)
    undo_exactly(run, 4)


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "rmsprop"])
@pytest.mark.parametrize(("value", "at"), [(np.nan, 1), (np.inf, 2), (1e18, 3)])
def test_a_gradient_beyond_fixed_point_trains_as_keras_does_and_undoes(name, value, at):
    def poison(gradients, step):
        first = tf.tensor_scatter_nd_update(gradients[0], [[0, 0]], [value])
        return [first, *gradients[1:]] if step == at else gradients

    run, twin = (Descent(o, alter=poison).train(at) for o in (ours(name, history=10), stock(name)))
    for actual, expected in zip(run.state(), twin.state(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    undo_exactly(run, at)


def test_a_state_between_two_steps_that_are_not_finite_is_refused():
    run = Descent(ours("adam", history=10), alter=spike(np.nan, 2)).train(3)
    assert_refused(run, "go back 1 more")
    run.optimizer.set_weights(run.states[1][4:])
    for variable, value in zip(run.variables, run.states[1], strict=False):
        variable.assign(value)
    undo_exactly(run.train(2), 2)


def test_an_error_in_the_gradient_function_changes_nothing():
    run = Descent(ours("adam", history=10)).train(2)
    state = run.state()
    for error, gradient_fn in [
        (ZeroDivisionError, lambda: 1 / 0),
        (ValueError, lambda: run.gradients(2)[:1]),
        (TypeError, run.gradients(2)),
    ]:
        with pytest.raises(error):
            run.optimizer.inverse(gradient_fn)
        assert_same(run.state(), state)
    undo_exactly(run, 2)


def test_a_compiled_step_outlives_the_optimizer_that_first_traced_it():
    for _ in range(2):
        run = Descent(ours("sgd", history=10))
        run.optimizer.build(run.variables)
        tf.function(run.optimizer.apply)(run.gradients(1))
        assert run.optimizer.undoable_steps() == 1
        del run
        gc.collect()


def test_gradients_far_below_epsilon_give_the_numbers_of_keras():
    def faint(gradients, step):
        return [1e-4 * gradient for gradient in gradients]

    optimizers = ours("adam", epsilon=1.0, history=10), stock("adam", epsilon=1.0)
    found, expected = (Descent(optimizer, alter=faint).train(10) for optimizer in optimizers)
    assert_close(found.state(), expected.state(), 1e-4)


def test_the_length_is_fixed_once_built():
    optimizer = Descent(ours("adam")).train(1).optimizer
    with pytest.raises(ValueError, match="fixed once"):
        optimizer.history = 10
