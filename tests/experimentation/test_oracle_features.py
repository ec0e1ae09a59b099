"""The features that keras-tuner can express, through a stock Tuner."""

import numpy as np
from keras_tuner import Objective

import keras_revopt as kr
from tests.tuner.tuners import search


def declare(hp):
    return hp.Float("x", 0.0, 1.0)


def test_a_list_of_objectives_gives_a_front_and_not_the_minimum_of_a_sum(tmp_path):
    def told(hp):  # a concave front: any sum is lowest at an end
        return {"a": declare(hp), "b": 1 - declare(hp) ** 2}

    objective = [Objective("a", "min"), Objective("b", "min")]
    tuner = search(told, tmp_path, True, declare, objective=objective, max_trials=12, strategy=None)
    places = [trial.parameters["x"] for trial in tuner.oracle.study.pareto_front()]
    assert len(places) == 12 and np.diff(np.sort(places)).max() < 0.25


def test_a_fidelity_saves_epochs_and_the_best_is_at_the_target(tmp_path):
    def told(hp):
        return (declare(hp) - 0.8) ** 2 + 0.2 / hp.Int("epochs", 1, 27, sampling="log") ** 0.5

    options = {"fidelity": "epochs", "max_trials": 20, "strategy": None}
    tuner = search(told, tmp_path, True, lambda hp: told(hp) and None, **options)
    best = tuner.get_best_hyperparameters()[0]
    assert best["epochs"] == 27 and abs(best["x"] - 0.8) < 0.05
    assert np.mean([trial.parameters["epochs"] for trial in tuner.oracle.study.trials]) < 27 / 2


def test_a_bandit_repeats_the_best_arm(tmp_path):
    rng = np.random.default_rng(0)

    def told(hp):
        return rng.normal({"a": 1.0, "b": 0.0, "c": 2.0}[hp.Choice("arm", ["a", "b", "c"])], 0.3)

    options = {"max_trials": 30, "strategy": kr.strategies.Bandit()}
    tuner = search(told, tmp_path, True, lambda hp: told(hp) and None, **options)
    assert [t.parameters["arm"] for t in tuner.oracle.study.trials].count("b") > 18
