import numpy as np
import pytest

import keras_revopt as kr
from keras_revopt import analysis
from keras_revopt.analysis.findings import findings
from keras_revopt.benchmarks.problem import between, floats
from tests.analysis import studies


def headlines(study):
    return [finding.headline for finding in findings(study)]


def test_importance_matches_the_variances_of_a_plane():
    shares = analysis.importance(studies.plane())
    assert list(shares) == ["x1", "x2", "x3"]
    assert list(shares.values()) == pytest.approx([0.9, 0.1, 0.0], abs=0.03)


def test_importance_sees_a_pure_interaction():
    study = studies.filled(floats([(-1, 1)] * 3), lambda p: {"loss": p["x1"] * p["x3"]}, 48)
    assert analysis.importance(study) == pytest.approx({"x1": 0.5, "x2": 0, "x3": 0.5}, abs=0.08)


@pytest.mark.parametrize("direction", ["min", "max"])
def test_a_plane_is_predicted_well(direction):
    study = studies.plane(direction=direction)
    check = analysis.cross_validate(study)
    assert check.predicted == pytest.approx(check.observed, abs=0.25)
    assert (check.low < check.high).all()
    assert "The model predicts loss well." in headlines(study)


def test_noise_is_predicted_poorly():
    random = np.random.default_rng(0)
    study = studies.filled(floats([(0, 1)] * 2), lambda p: {"loss": random.normal()}, 60)
    assert "The model predicts loss poorly." in headlines(study)


def test_a_lucky_best_is_called_out():
    study = kr.Study(floats([(0, 1)]), {"loss": "min"})
    noise = np.random.default_rng(0).normal(0, 0.1, 40)
    study.attach([{"x1": i / 39, "loss": i / 39 + noise[i]} for i in range(40)])
    study.attach({"x1": 0.3}, {"loss": -0.2})
    assert "The best trial may have been lucky." in headlines(study)
    assert "The best trial may have been lucky." not in headlines(studies.plane())


def test_a_few_results_are_not_judged():
    assert "The model of loss cannot be judged." in headlines(studies.plane(5))


def test_narrow_intervals_are_called_out():
    class TooSure(kr.strategies.Sobol):
        def predict(self, request, points):
            return {"loss": (points[:, 0], np.full(len(points), 0.01))}

        def cross_validate(self, request, metric):
            values = request.values(metric)
            return np.arange(len(values)), values[:, None] + [0.01, 0.02, 0.03]

    study = kr.Study(floats([(0, 1)]), {"loss": "min"}, strategy=TooSure())
    study.attach([{"x1": x, "loss": x} for x in np.linspace(0, 1, 10)])
    assert "The model is too sure about loss." in headlines(study)


@pytest.mark.parametrize(
    ("parameter", "value", "side"),
    [
        (between("p", 0.0, 1.0), 0.995, "upper"),
        (between("p", 0.0, 1.0), 0.9, None),
        (between("p", 1e-6, 1.0, log=True), 1e-3, None),
        (between("p", 1e-6, 1.0, log=True), 1.1e-6, "lower"),
        (between("p", 1, 4), 4, "upper"),
        (between("p", 1, 4), 2, None),
        (between("p", 1, 2), 2, None),
        ({"name": "p", "type": "choice", "values": [8, 16, 32], "is_ordered": True}, 8, "lower"),
        ({"name": "p", "type": "choice", "values": list("abc")}, "a", None),
        (between("p", 1, 9) | {"is_fidelity": True, "target_value": 9}, 9, None),
    ],
)
def test_bounds(parameter, value, side):
    study = kr.Study([parameter], {"loss": "min"})
    study.attach({"p": value}, {"loss": 1.0})
    assert analysis.at_bounds(study) == ({"p": side} if side else {})
    assert ("The best trial lies at a bound." in headlines(study)) == bool(side)


def test_looking_does_not_change_the_search():
    def next_trial(look):
        study = kr.Study(floats([(0, 1)] * 2), {"loss": "min"}, seed=0)
        for _ in range(7):
            (trial,) = study.ask()
            study.tell(trial, {"loss": (trial.parameters["x1"] - 0.3) ** 2})
            look(study)
        return study.ask()[0].parameters

    assert next_trial(analysis.cross_validate) == next_trial(repr)
