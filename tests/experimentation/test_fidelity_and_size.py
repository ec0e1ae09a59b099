import numpy as np
import pytest

import keras_revopt as kr
from keras_revopt.strategies import Sobol, trust_region
from tests.strategies.searches import SQUARE, between, bowl, column, cube, lowest, search

EPOCHS = between("epochs", 1, 32, is_fidelity=True, target_value=32)


@pytest.mark.parametrize(("cost", "batch"), [(None, 1), ("seconds", 1), ("seconds", 3)])
def test_low_fidelities_find_the_optimum_for_less(cost, batch):
    def told(p):
        loss = bowl(p) + 0.3 * (1 - p["epochs"] / 32) ** 2 * (1 + 0.2 * p["x"])
        return {"loss": loss, **({cost: 2.0 * p["epochs"]} if cost else {})}

    study = search(told, 24, [*SQUARE, EPOCHS], batch, cost=cost)
    assert study.best().parameters["epochs"] == study.best_predicted().parameters["epochs"] == 32
    assert lowest(study) < 2e-3
    assert column(study, "epochs").mean() < 16


def test_a_fidelity_that_saves_nothing_is_not_used():
    def told(p):
        return {"loss": bowl(p) + np.sin(9 * p["x"]) * (1 - p["epochs"] / 32), "seconds": 5.0}

    study = search(told, 16, [*SQUARE, EPOCHS], cost="seconds")
    assert (column(study, "epochs")[8:] == 32).all()


def test_a_fidelity_with_two_objectives_and_a_limit():
    def told(p):
        return {"a": p["x"] + 1 / p["epochs"], "b": (1 - p["x"]) ** 2 + p["y"], "c": p["x"]}

    objectives = {"a": "min", "b": "min"}
    front = search(
        told, 20, [*SQUARE, EPOCHS], 2, objectives, constraints="c <= 0.6"
    ).pareto_front()
    assert front and all(t.parameters["epochs"] == 32 and t.metrics["c"] <= 0.6 for t in front)


def test_of_two_equal_optima_the_cheap_one_gets_the_trials():
    def told(p):
        loss = np.cos(4 * np.pi * p["x"]) + (p["y"] - 0.3) ** 2
        return {"loss": loss, "time": np.exp(8 * p["x"])}

    def spent(**options):
        studies = [search(told, 18, seed=seed, **options) for seed in range(3)]
        assert max(map(lowest, studies)) < -0.99
        return sum(trial.metrics["time"] for study in studies for trial in study.trials[4:])

    assert spent(cost="time") < 0.8 * spent(metrics=["time"])


def test_a_better_optimum_is_found_although_it_costs_more():
    def told(p):
        return {"loss": bowl(p), "time": np.exp(8 * p["x"])}

    assert lowest(search(told, 14, cost="time")) < 2e-3


@pytest.mark.parametrize(("growth", "cheap"), [(8, 0.25), (-8, 0.75)])
def test_of_two_equal_optima_the_cheap_one_is_tried_first(growth, cheap):
    study = kr.Study([between("x")], {"loss": "min"}, cost="time", seed=0)
    for x in (0.0, 0.12, 0.33, 0.5, 0.67, 0.88, 1.0):
        study.attach({"x": x}, {"loss": np.cos(4 * np.pi * x), "time": np.exp(growth * x)})
    assert study.ask()[0].parameters["x"] == pytest.approx(cheap, abs=0.1)


def test_trust_region_follows_streaks():
    start = [5.0, 4.0]
    assert trust_region.side_length(np.array([*start, 3, 2, 1]), 2) == 1.6
    assert trust_region.side_length(np.array([*start, *[9] * trust_region.FAILURES]), 2) == 0.4


def test_a_hundred_parameters_of_which_eight_matter():
    centre = np.array([0.8, 0.25, 0.7, 0.35, 0.15, 0.65, 0.3, 0.75])

    def well(p):
        return 1 - np.exp(-2 * np.sum(([p[f"x{i}"] for i in range(8)] - centre) ** 2))

    found = lowest(search(well, 50, cube(100)))
    assert found < lowest(search(well, 200, cube(100), strategy=Sobol())) / 2
