"""The binomial schedule and the planner, which need no model."""

import functools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_revopt.unroll import binomial
from keras_revopt.unroll.plan import Planner


@functools.cache
def fewest_advances(leaves, slots):
    if leaves == 1 or slots == 0:
        return 0 if leaves == 1 else np.inf
    return min(
        first + fewest_advances(leaves - first, slots - 1) + fewest_advances(first, slots)
        for first in range(1, leaves)
    )


@given(st.integers(1, 60), st.integers(1, 8))
def test_the_schedule_reverses_every_leaf_within_its_slots_at_least_cost(leaves, slots):
    held, reversed_leaves, runs = [0], [], 0
    for start, stop, reverse in binomial.schedule(leaves, slots):
        assert start == held[-1]
        runs += stop - start
        if reverse:
            reversed_leaves.append(held.pop())
        else:
            held.append(stop)
        assert len(held) - 1 <= slots
    assert reversed_leaves == list(range(leaves))[::-1]
    assert runs == binomial.forward_runs(leaves, slots) == leaves + fewest_advances(leaves, slots)


@given(st.integers(1, 5000), st.sampled_from(["auto", "reversible", "checkpointed", "stored"]))
def test_the_least_budget_that_a_refusal_names_is_the_least(steps, strategy):
    planner = Planner(steps, state=800, exact_state=1600, longest=steps)
    tape = np.arange(steps + 1) // 52 * 100 if strategy in ("auto", "reversible") else None
    with pytest.raises(ValueError, match="least") as refusal:
        planner.choose(strategy, 1, tape)
    least = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    assert planner.choose(strategy, least, tape).needs <= least
    with pytest.raises(ValueError, match="least"):
        planner.choose(strategy, least - 1, tape)


def test_more_memory_buys_a_cheaper_plan():
    planner, tape = Planner(10_000, 800, 1600, 10_000), np.arange(10_001) // 52 * 100
    plans = [planner.choose("auto", budget, tape) for budget in (6_000, 12_000, 30_000, 9_000_000)]
    assert [plan.cost for plan in plans] == sorted({plan.cost for plan in plans}, reverse=True)
    assert [(plan.strategy, plan.leaves) for plan in plans[2:]] == [
        ("reversible", 1),
        ("stored", 1),
    ]
