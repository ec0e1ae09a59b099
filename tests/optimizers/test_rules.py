"""Optimizers that users write as a rule, and the information that a step destroys."""

import math
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.linalg import hadamard

import keras_revopt as kr
from keras_revopt.rules import Add, Overwrite, Rule, Scale, Slot
from tests.optimizers.setups import Descent, assert_close, assert_same, ours, stock


class Coupled(kr.optimizers.RuleOptimizer):
    """Adds before it decays, reads the weight in a slot, and would divide 0 by 0 in spare lanes."""

    rule = Rule(
        [Slot("push")],
        [
            Add("push", lambda gradient, weight, pull: gradient / tf.abs(gradient) + pull * weight),
            Scale("push", lambda step: step / (step + 20)),
            Add("weight", lambda push, learning_rate: -learning_rate * push),
        ],
    )

    def __init__(self, learning_rate=0.1, pull=0.5, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.pull = pull


@pytest.mark.parametrize("history", [None, 12])
def test_a_rule_is_all_that_an_optimizer_needs(history):
    run = Descent(Coupled.from_config(Coupled(pull=0.25, history=history).get_config()))
    weight, push = run.variables[0].numpy().astype(float), 0
    for step in range(1, 13):
        sign = np.sign(0.5 * weight + np.cos(weight + step))
        push = (push + sign + 0.25 * weight) * step / (step + 20)
        weight = weight - 0.1 * push
    assert_close(run.train(12).state()[:1], [weight])
    for _ in range(12 if history else 1):
        expected = run.undo()
        assert_close(run.state(), expected, 0 if history else 1e-4)


def test_mistakes_in_a_subclass_are_named():
    class Forgetful(kr.optimizers.RuleOptimizer):
        rule = Coupled.rule

    class Lossy(kr.optimizers.RuleOptimizer):
        rule = Rule([], [Overwrite("weight", lambda weight: tf.abs(weight))])

    class Meddling(kr.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(-gradient, variable, learning_rate)

    class Normalized(kr.optimizers.RuleOptimizer):
        rule = Rule([], [Add("weight", lambda gradient: -gradient / tf.norm(gradient))])

    with pytest.raises(ValueError, match="element by element"):
        Descent(Normalized(0.1, history=5)).train(1)
    with pytest.raises(ValueError, match=r"lacks: \['pull'\]"):
        Descent(Forgetful(0.1)).train(1)
    with pytest.raises(kr.IrreversibleError, match=r"overwrites \['weight'\]"):
        Descent(Lossy(0.1)).train(1).undo()
    with pytest.raises(ValueError, match="overrides `update_step`"):
        Meddling(history=5)
    ascent = Descent(keras.optimizers.Adam(), alter=lambda gradients, _: [-g for g in gradients])
    assert_close(Descent(Meddling()).train(2).state(), ascent.train(2).state())


X = np.random.default_rng(0).normal(size=(16, 2))


def loss_of(weights):
    """A 2-3-1 tanh net, with its nine weights in one vector."""
    hidden = tf.tanh(X @ tf.reshape(weights[:6], (2, 3)))
    return tf.reduce_mean((tf.reduce_sum(hidden * weights[6:], 1) - np.sin(X[:, 0])) ** 2)


def gradients_of(weights):
    with tf.GradientTape() as tape:
        loss = loss_of(weights)
    return tape.gradient(loss, [weights])


@pytest.mark.parametrize(
    "name", ["momentum", "adamw", "centered-momentum", "sgd", "nesterov", "rmsprop"]
)
def test_information_loss_is_that_of_the_exact_jacobian_of_keras_step(name, monkeypatch):
    start = np.random.default_rng(1).normal(size=9)
    weights, optimizer, namesake = tf.Variable(start), ours(name), stock(name)
    for one in (optimizer, namesake):
        weights.assign(start)
        for _ in range(3):
            one.apply(gradients_of(weights), [weights])
    # Over all the rows of a Hadamard matrix, the probes' errors cancel exactly.
    orthogonal = SimpleNamespace(choice=lambda signs, shape: hadamard(16, float)[:, :9])
    random = kr.optimizers.information_loss(optimizer, lambda: loss_of(weights))
    monkeypatch.setattr(np.random, "default_rng", lambda seed: orthogonal)
    bits = kr.optimizers.information_loss(optimizer, lambda: loss_of(weights))
    assert random == pytest.approx(bits, abs=0.25)

    state = [weights, *namesake.variables[2:]]
    point = np.concatenate([variable.numpy() for variable in state])

    def step(vector):
        namesake.iterations.assign(3)
        for variable, part in zip(state, vector.reshape(-1, 9), strict=True):
            variable.assign(part)
        namesake.apply(gradients_of(weights), [weights])
        return np.concatenate([variable.numpy() for variable in state])

    nudges = np.diag(1e-6 * np.abs(point))
    jacobian = [(step(point + d) - step(point - d)) / (2 * d.sum()) for d in nudges]
    assert bits == pytest.approx(-np.linalg.slogdet(jacobian)[1] / math.log(2), rel=1e-4)


def test_information_loss_changes_nothing_and_knows_its_limits():
    run = Descent(ours("sgd")).train(1)
    state = run.state()

    def bowl():
        return sum(tf.reduce_sum(tf.square(variable)) for variable in run.variables)

    expected = -58 * math.log2(1 - 0.05 * 2)
    assert kr.optimizers.information_loss(run.optimizer, bowl) == pytest.approx(expected, 1e-4)
    assert_same(run.state(), state)
    assert kr.optimizers.information_loss(ours("amsgrad"), variables=run.variables) == math.inf
    with pytest.raises(ValueError, match="loss_fn"):
        kr.optimizers.information_loss(run.optimizer)
    with pytest.raises(ValueError, match="must come from"):
        kr.optimizers.information_loss(stock("sgd"))
