import math

import numpy as np
import pytest
from scipy.optimize import minimize

from keras_revopt.benchmarks import PROBLEMS, Problem
from keras_revopt.benchmarks.synthetic import HIDDEN_COORDINATES, off_centre
from keras_revopt.records import Space
from keras_revopt.records.pareto import hypervolume

HARTMANN6 = [0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]


def named(values, indices=None):
    return {f"x{i}": v for i, v in zip(indices or range(1, 101), values, strict=False)}


MINIMIZERS = {
    "branin": named([math.pi, 2.275]),
    "hartmann6": named(HARTMANN6),
    "noisy-hartmann3": named([0.114614, 0.555649, 0.852547]),
    "mixed5": {"x1": 0.75, "rate": 10**-3.5, "count": 12, "kind": "b", "switch": "on"},
    "rosenbrock4": named([1.0] * 4),
    "ackley20": named(5 * off_centre(20)),
    "noisy-styblinski3": named([-2.903534] * 3),
    "conditional6": {"branch": "deep", "x1": 0.72, "x3": 0.8, "x4": 0.25},
    "constrained-hartmann6": named(HARTMANN6),
    "hidden-hartmann6": named([0.5] * 100) | named(HARTMANN6, HIDDEN_COORDINATES),
}


@pytest.mark.parametrize("name", MINIMIZERS)
def test_the_optimum_is_attained_off_centre_and_nothing_nearby_is_lower(name):
    problem, best = PROBLEMS[name], MINIMIZERS[name]
    space = Space(problem.parameters)
    metrics = problem.evaluate(space.check(best))
    assert problem.admits(metrics)
    assert metrics["loss"] == pytest.approx(problem.optimum, abs=1e-5)
    start = space.encode([best])[0]
    assert np.abs(start - 0.5).max() >= 0.09

    def loss(point):
        return problem.evaluate(space.decode(point[None])[0])["loss"]

    if space.width < 10:
        assert minimize(loss, start, method="Nelder-Mead").fun >= problem.optimum - 1e-9
    assert min(map(loss, space.sample(50, 0))) > problem.optimum


def test_the_largest_hypervolumes():
    grid = np.linspace(0, 1, 2000)
    fronts = {
        "dtlz2": [named([x, *(0.5 + 0.4 * off_centre(5))]) for x in grid],
        "branin-currin": [named([x, y]) for x in grid[:260:2] for y in grid[1599::8]],
    }
    for name, configurations in fronts.items():
        problem = PROBLEMS[name]
        points = [list(problem.evaluate(p).values()) for p in configurations]
        assert 0.995 < hypervolume(points, problem.reference) / problem.optimum <= 1


@pytest.mark.parametrize("name", ["svm-digits", "boosting-diabetes"])
def test_real_problems_are_repeatable_and_depend_on_their_parameters(name):
    problem = PROBLEMS[name]
    space = Space(problem.parameters)
    configurations = space.decode(space.sample(4, 0))
    losses = [problem.evaluate(p)["loss"] for p in configurations]
    assert problem.evaluate(configurations[0])["loss"] == losses[0]
    assert len(set(losses)) > 1


def test_bad_problems_are_refused():
    with pytest.raises(ValueError, match="at least 1"):
        Problem("p", [], abs, trials=0)
    with pytest.raises(ValueError, match="reference"):
        Problem("p", [], abs, trials=1, objectives=("a", "b"))
    with pytest.raises(ValueError, match=r"must report \['loss'\]"):
        Problem("p", [], lambda p: {"lost": 1.0}, trials=1).evaluate({})
