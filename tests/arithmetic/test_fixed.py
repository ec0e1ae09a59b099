"""Fixed point against Python's unbounded integers."""

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_revopt import rules
from keras_revopt.arithmetic import fixed, floating


def limbs_of(number, wide):
    parts = divmod(number, 2**44) if wide else (number,)
    return fixed.carry(tuple(tf.constant([part], tf.float64) for part in parts))


def integer_of(limbs):
    parts = [int(limb[0]) for limb in limbs]
    return parts[0] if len(parts) == 1 else parts[0] * 2**44 + parts[1]


@given(st.integers(-(2**95), 2**95), st.booleans(), st.booleans())
def test_a_pushed_byte_is_the_remainder_and_pops_back(number, wide, due):
    number = number if wide else number >> 44
    pushed, byte = fixed.push_byte(limbs_of(number, wide), tf.constant(due))
    assert integer_of(pushed) * (256 if due else 1) + int(byte[0]) == number
    assert integer_of(fixed.pop_byte(pushed, tf.constant(due), byte)) == number


@given(st.integers(0, 1000), st.sampled_from([rules.sgd(True), rules.adam(), rules.rmsprop(True)]))
def test_a_step_agrees_with_floating_point_and_undoes_exactly(seed, rule):
    rng, rule = np.random.default_rng(seed), rule.with_weight_decay()
    values = {name: tf.constant(rng.uniform(0.1, 0.9), tf.float64) for name in rule.hyperparameters}
    values.update(step=tf.constant(3.0, tf.float64), gradient=tf.constant(rng.normal(size=5)))
    start = {name: tf.constant(rng.uniform(0.1, 1, 5)) for name in rule.registers}
    before = dict.fromkeys(start, tf.constant(2.0**-36, tf.float64))
    after = {name: before[name] * move.factor(values) for name, move in rule.scales.items()}
    registers = {name: fixed.encode(start[name], before[name], False) for name in start}
    moved, scales = fixed.apply(rule.moves, registers, before, after, values, tf.float64)
    expected = floating.apply(rule.moves, {**values, **start})
    undone, _ = fixed.apply(rule.moves, moved, scales, before, values, tf.float64, backwards=True)
    for name in start:
        found = fixed.decode(moved[name], scales[name], tf.float64)
        np.testing.assert_allclose(found, expected[name], atol=1e-9)
        np.testing.assert_array_equal(undone[name], registers[name])
