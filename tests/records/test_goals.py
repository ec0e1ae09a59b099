import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_revopt.records import Goals, non_dominated
from keras_revopt.records.constraints import parse_constraint
from keras_revopt.records.pareto import hypervolume

POINTS = st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=12).map(np.array)


@pytest.mark.parametrize(
    ("text", "weights", "bound"),
    [
        ("x1 + 2 * x2 <= 4", {"x1": 1, "x2": 2}, 4),
        ("a>=b", {"a": -1, "b": 1}, 0),
        ("-a*1e-2 - -b + 1 <= a + 3", {"a": -1.01, "b": 1}, 2),
        ("20 >= block/units", {"block/units": 1}, 20),
        ("`a <= b; DROP` <= .5", {"a <= b; DROP": 1}, 0.5),
        ("top-5 error - x <= 0", {"top-5 error": 1, "x": -1}, 0),
    ],
)
def test_constraints_are_read(text, weights, bound):
    constraint = parse_constraint(text, ["top-5 error"])
    assert (constraint.weights, constraint.bound) == (pytest.approx(weights), bound)


@pytest.mark.parametrize(
    "text",
    ["", "x", "x < 1", "x == 1", "x * y <= 1", "0 <= x <= 1", "1 <= 2", "x <= 1e999", "f(x) <= 1"],
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="one linear inequality"):
        parse_constraint(text)


def test_limits_on_metrics():
    goals = Goals({"loss": "min"}, ["2 * size <= 8", "size >= 1"])
    admitted = [goals.admits({"loss": 0.0, "size": size}) for size in (0.9, 1, 4, 4.1, np.nan)]
    assert admitted == [False, True, True, False, False]
    with pytest.raises(ValueError, match="No value satisfies both"):
        Goals({"loss": "min"}, ["size <= 1", "size >= 2"])
    with pytest.raises(ValueError, match="combines"):
        Goals({"loss": "min"}, ["size + time <= 1"])


@given(POINTS)
def test_the_pareto_set_against_brute_force(points):
    beaten = [any((other >= p).all() and (other > p).any() for other in points) for p in points]
    assert list(~non_dominated(points)) == beaten


@given(POINTS)
def test_hypervolume_against_counting_cells(points):
    cells = sum((points <= cell).all(1).any() for cell in itertools.product(range(4), repeat=3))
    assert hypervolume(points, [4, 4, 4]) == cells
