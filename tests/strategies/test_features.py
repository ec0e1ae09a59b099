"""Searches with gradients, and with outcome constraints."""

import numpy as np
import pytest

from keras_revopt import acquisition as acq
from keras_revopt.strategies import Bayesian
from tests.strategies.searches import SQUARE, between, bowl, cube, lowest, one_of, search

CENTRE = np.array([0.8, 0.25, 0.7, 0.35, 0.15, 0.65, 0.3, 0.75])


def well(p, slopes=None):
    offset = np.array([p[f"x{i}"] for i in range(8)]) - CENTRE
    loss = 1 - np.exp(-2 * offset @ offset)
    if slopes is None:
        return loss
    gradient = slopes(4 * offset * (1 - loss))
    return {"loss": loss}, {"loss": {f"x{i}": g for i, g in enumerate(gradient)}}


def test_gradients_save_most_of_the_trials():
    assert lowest(search(lambda p: well(p, lambda g: g), 10, cube(8))) < lowest(
        search(well, 30, cube(8))
    )


@pytest.mark.parametrize("size", [1.0, 1e12, np.nan])
def test_useless_gradients_cost_little(size):
    rng = np.random.default_rng(0)
    study = search(lambda p: ({"loss": bowl(p)}, {"loss": {"x": size * rng.normal()}}), 16)
    assert lowest(study) < 1e-3


@pytest.mark.parametrize(
    "acquisition",
    [None, acq.UpperConfidenceBound(), acq.ThompsonSampling(), acq.ExpectedImprovement()],
)
def test_partial_gradients_in_a_conditional_space_in_batches(acquisition):
    parameters = [
        one_of("kind", ["a", "b"], dependents={"b": ["rate"]}),
        between("rate", 1e-4, 1.0, log_scale=True),
        *SQUARE,
    ]

    def told(p):
        slopes = {"x": 2 * (p["x"] - 0.8)}
        if p["kind"] == "a":
            return {"loss": bowl(p) + 0.5}, {"loss": slopes}
        miss = np.log(p["rate"] / 0.1) / 8
        return {"loss": bowl(p) + miss**2}, {"loss": {**slopes, "rate": miss / 4 / p["rate"]}}

    assert lowest(search(told, 20, parameters, 2, strategy=Bayesian(acquisition))) < 2e-3


@pytest.mark.parametrize("acquisition", [None, acq.UpperConfidenceBound()])
def test_a_small_feasible_region_is_found_and_searched(acquisition):
    rng = np.random.default_rng(0)

    def told(p):
        distance = np.hypot(p["x"] - 0.15, p["y"] - 0.3)
        return {"loss": bowl(p), "distance": distance + rng.normal(0, 0.002)}

    study = search(told, 28, constraints=["distance <= 0.08"], strategy=Bayesian(acquisition))
    assert all(trial.metrics["distance"] > 0.08 for trial in study.trials[:4])
    assert lowest(study) == pytest.approx(0.57**2, abs=0.015)


def test_a_metric_limited_on_both_sides():
    study = search(
        lambda p: {"loss": bowl(p), "sum": p["x"] + p["y"]},
        20,
        constraints=["sum >= 0.78", "sum <= 0.8"],
    )
    assert lowest(study) == pytest.approx(0.06, abs=2e-3)
