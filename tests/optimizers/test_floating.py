"""`inverse` without a history: accurate, or a refusal that changes nothing."""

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
)


def assert_refused(run, message, gradient_fn=None):
    state = run.state()
    with pytest.raises(kr.IrreversibleError, match=message):
        run.optimizer.inverse(gradient_fn) if gradient_fn else run.undo()
    assert_same(run.state(), state)


def undo_closely(run):
    expected, actual = run.undo(), run.state()
    assert_close(actual[:4], expected[:4], 1e-4)
    assert_close(actual[4:], expected[4:], 1e-2)


@pytest.mark.parametrize("name", REVERSIBLE)
def test_a_few_steps_undo_and_a_wrong_gradient_does_not(name):
    run = Descent(ours(name, weight_decay=0.1)).train(10)
    assert_refused(run, "not the one that this step took", lambda: run.gradients(99))
    for _ in range(2):
        undo_closely(run)


@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "adam", "rmsprop-momentum"])
def test_the_first_step_undoes(name):
    undo_closely(Descent(ours(name)).train(1))


@pytest.mark.parametrize(
    ("arguments", "alter"),
    [({"use_ema": True}, None), ({"clipnorm": 0.5}, None), ({}, sparse_first)],
    ids=["ema", "clipnorm", "sparse"],
)
def test_arguments_undo(arguments, alter):
    undo_closely(Descent(ours("adam", **arguments), alter=alter).train(6))


@pytest.mark.parametrize(("name", "decay"), [("momentum", "momentum"), ("adam", "beta_1")])
def test_it_refuses_before_it_is_inaccurate_and_points_to_history(name, decay):
    run = Descent(ours(name, **{decay: 0.6})).train(40)
    with pytest.raises(kr.IrreversibleError, match="history=N"):
        while True:
            undo_closely(run)
    assert 10 < len(run.states) < 37
    assert_refused(run, "history=N")
    undo_closely(run.train(1))
    assert_refused(run, "history=N")


def test_an_implicit_step_with_two_solutions_is_not_undone_to_the_wrong_one():
    # With this rate both 2 and -0.5 step to -2, and iteration finds neither for certain.
    weight, optimizer = keras.Variable([2.0]), kr.optimizers.SGD(1.0)

    def gradient():
        return [tf.where(weight > 0, 2 * weight, 1.5)]

    optimizer.apply(gradient(), [weight])
    with pytest.raises(kr.IrreversibleError, match="history=N"):
        optimizer.inverse(gradient)
    assert weight.numpy() == [-2.0]


def test_an_implicit_step_is_solved_where_plain_iteration_would_diverge():
    weight, optimizer = keras.Variable([1.0, -2.0]), kr.optimizers.SGD(0.5)

    def gradient():
        return [weight * [3.0, 0.5]]

    optimizer.apply(gradient(), [weight])
    optimizer.inverse(gradient)
    np.testing.assert_allclose(weight, [1.0, -2.0], rtol=1e-5)


def test_a_gradient_that_is_not_finite_is_refused():
    run = Descent(ours("adam"), alter=lambda gradients, _: [g * np.nan for g in gradients])
    assert_refused(run.train(1), "not finite")


def test_amsgrad_says_why_it_cannot_be_undone():
    assert_refused(Descent(ours("amsgrad")).train(2), "running maximum")


@pytest.mark.parametrize("history", [None, 10])
def test_constraints_and_overwriting_with_the_average_say_why(history):
    run = Descent(ours("adam", history=history))
    run.variables[0].constraint = keras.constraints.NonNeg()
    assert_refused(run.train(2), "constraint on 'kernel'")

    run = Descent(ours("adam", history=history, use_ema=True, ema_overwrite_frequency=3))
    assert_refused(run.train(3), "moving average")

    run = Descent(ours("adam", history=history, use_ema=True)).train(3)
    run.optimizer.finalize_variable_values(run.variables)
    assert_refused(run, "moving average")


def test_inverse_inside_a_function_is_refused():
    run = Descent(ours("adam")).train(1)
    with pytest.raises(RuntimeError, match="eagerly"):
        tf.function(run.undo, autograph=False)()
