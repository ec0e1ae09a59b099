import copy
import json
import math
import threading

import keras_tuner
import numpy as np
import pytest
from keras_tuner import Objective

import keras_revopt as kr
from tests.tuner.tuners import StockTuner, bowl, make, search

both_tuners = pytest.mark.parametrize("stock", [True, False], ids=["stock", "ours"])


def tried(tuner):
    return [trial.parameters for trial in tuner.oracle.study.trials]


def test_the_default_strategy_finds_the_minimum(tmp_path):
    tuner = search(bowl, tmp_path, declare=bowl, strategy=None, max_trials=18)
    assert tuner.get_best_hyperparameters()[0]["x"] == pytest.approx(0.3, abs=0.05)
    assert tuner.oracle.get_best_trials()[0].score == min(
        trial.score for trial in tuner.oracle.trials.values()
    )
    assert tuner.remaining_trials == 0


@pytest.mark.parametrize(
    ("declare", "expected"),
    [
        (lambda hp: hp.Int("v", 1, 10, sampling="log"), list(range(1, 11))),
        (lambda hp: hp.Int("v", 1, 6, sampling="reverse_log"), list(range(1, 7))),
        (lambda hp: hp.Int("v", 32, 100, step=32), [32, 64, 96]),
        (lambda hp: hp.Int("v", 2, 32, step=2, sampling="log"), [2, 4, 8, 16, 32]),
        (lambda hp: hp.Int("v", 3, 3), [3]),
        (lambda hp: hp.Float("v", 0, 1, step=0.1), [k / 10 for k in range(11)]),
        (lambda hp: hp.Float("v", 1e-3, 1, step=10, sampling="log"), [0.001, 0.01, 0.1, 1.0]),
        (lambda hp: hp.Float("v", 1, 8, step=2, sampling="reverse_log"), [1.0, 5.0, 7.0, 8.0]),
        (lambda hp: hp.Boolean("v"), [False, True]),
        (lambda hp: hp.Choice("v", ["a", "b", "c"]), ["a", "b", "c"]),
        (lambda hp: hp.Fixed("v", "only"), ["only"]),
    ],
)
def test_each_value_is_tried_once_and_then_the_search_ends(tmp_path, declare, expected):
    seen = []
    search(lambda hp: seen.append(declare(hp)) or 0.0, tmp_path, declare=declare, max_trials=50)
    assert sorted(seen) == expected
    assert {type(value) for value in seen} == {type(expected[0])}


def test_keras_tuners_own_maps_are_still_wrong():
    hp = keras_tuner.HyperParameters()
    hp.Int("v", 1, 10, sampling="log")
    hp.Float("w", 0, 1, step=0.1)
    assert hp.space[0].prob_to_value(1.0) == 11
    assert hp.space[1].prob_to_value(1.0) != 1.0


def branches(hp):
    kind = hp.Choice("kind", ["dense", "conv"])
    with hp.conditional_scope("kind", ["dense"]):
        if kind == "dense":
            size = hp.Int("size", 1, 2)
    with hp.conditional_scope("kind", ["conv"]):
        if kind == "conv":
            size = {"small": 10, "large": 20}[hp.Choice("size", ["small", "large"])]
            with hp.conditional_scope("size", ["large"]):
                size += bool(hp.Boolean("pool"))
    return float(size)


@both_tuners
def test_nested_conditions_and_one_name_in_two_branches(tmp_path, stock):
    tuner = search(branches, tmp_path, stock, declare=branches, max_trials=30)
    assert sorted(t.score for t in tuner.oracle.trials.values()) == [1, 2, 10, 20, 21]
    assert {"kind": "conv", "size": "small"} in tried(tuner)
    assert branches(tuner.get_best_hyperparameters()[0]) == 1


def test_keras_tuner_still_loses_a_name_in_two_branches():
    hp = keras_tuner.HyperParameters()
    hp.Choice("kind", ["a", "b"])
    for kind in "ab":
        hp.Int("size", 1, 2, parent_name="kind", parent_values=[kind])
    hp.ensure_active_values()
    assert "size" not in hp.values


def test_names_that_appear_mid_search_are_tuned(tmp_path):
    tuner = search(bowl, tmp_path, max_trials=12)
    assert tried(tuner)[0] == {"x": -1.0, "deep": False}
    assert len({p["late"] for p in tried(tuner) if "late" in p}) > 5
    for trial in tuner.oracle.trials.values():
        assert trial.score == bowl(trial.hyperparameters)


@both_tuners
@pytest.mark.parametrize("declare", [None, bowl])
def test_a_resumed_search_equals_an_unbroken_one(tmp_path, stock, declare):
    whole = search(bowl, tmp_path / "a", stock, declare, max_trials=12)
    for trials in (1, 5, 12):
        pieces = search(bowl, tmp_path / "b", stock, declare, max_trials=trials)
    assert tried(pieces) == tried(whole)
    pieces.reload()
    assert len(pieces.oracle.trials) == 12


def test_the_default_strategy_resumes_exactly_while_the_space_grows(tmp_path):
    whole = search(bowl, tmp_path / "a", strategy=None, max_trials=10)
    for trials in (1, 6, 7, 10):
        pieces = search(bowl, tmp_path / "b", strategy=None, max_trials=trials)
    assert tried(pieces) == tried(whole) and any("late" in p for p in tried(whole))


def test_a_related_project_and_a_cost_reach_the_default_strategy(tmp_path):
    def function(hp):
        x = hp.Float("x", -1.0, 1.0)
        return {"val_loss": (x - 0.3) ** 2, "price": 2 + x}

    shared = {"declare": function, "objective": "val_loss", "cost": "price"}
    search(function, tmp_path / "old", max_trials=16, **shared)
    related = [tmp_path / "old/p"]
    tuner = search(function, tmp_path, strategy=None, related=related, max_trials=6, **shared)
    assert len(tuner.oracle.study.history().related[0].trials) == 16
    assert tuner.get_best_hyperparameters()[0]["x"] == pytest.approx(0.3, abs=0.1)


@both_tuners
@pytest.mark.parametrize("in_build", [True, False])
def test_new_bounds_in_the_code_beat_the_stored_ones(tmp_path, stock, in_build):
    for low, trials in ((0.0, 4), (5.0, 10)):

        def function(hp, low=low):
            return hp.Float("x", low, low + 1)

        tuner = search(function, tmp_path, stock, function if in_build else None, max_trials=trials)
    values = [p["x"] for p in tried(tuner)]
    assert max(values[:4]) <= 1 and min(values[4:]) >= 5 and len(set(values)) == 10
    assert tuner.get_best_hyperparameters()[0]["x"] == min(values[4:])


def test_a_space_that_has_left_all_its_trials_says_why_none_is_best(tmp_path, caplog):
    search(lambda hp: float(hp.Fixed("epochs", 5)), tmp_path)
    tuner = make(None, tmp_path, False, lambda hp: hp.Fixed("epochs", 9))
    assert tuner.get_best_hyperparameters() == [] and "present search space" in caplog.text


def test_given_hyperparameters_override_and_limit_the_code(tmp_path):
    hp = keras_tuner.HyperParameters()
    hp.Float("x", 0.5, 0.6)
    tuner = search(bowl, tmp_path, declare=bowl, hyperparameters=hp, tune_new_entries=False)
    assert all(list(p) == ["x"] and 0.5 <= p["x"] <= 0.6 for p in tried(tuner))
    assert tuner.get_best_hyperparameters()[0]["deep"] is False
    with pytest.raises(RuntimeError, match="allow_new_entries"):
        search(bowl, tmp_path / "b", hyperparameters=hp, allow_new_entries=False)


def test_a_fixed_parent_hides_its_other_branches(tmp_path):
    hp = keras_tuner.HyperParameters()
    hp.Fixed("kind", "dense")
    tuner = search(branches, tmp_path, declare=branches, hyperparameters=hp)
    assert sorted(p["size"] for p in tried(tuner)) == [1, 2]


def test_seed_zero_is_a_seed_and_overwrite_starts_again(tmp_path):
    first = tried(search(bowl, tmp_path, declare=bowl, max_trials=6))
    assert tried(search(bowl, tmp_path, declare=bowl, max_trials=3, overwrite=True)) == first[:3]
    assert len(kr.Study.load(tmp_path / "p").trials) == 3


def test_numpy_scalars_are_saved(tmp_path):
    def function(hp):
        return np.float32(hp.Float("x", np.float32(0), np.float32(1)))

    search(function, tmp_path, max_trials=3)
    assert json.loads((tmp_path / "p/trial_2/trial.json").read_text())["status"] == "COMPLETED"


@both_tuners
def test_broken_json_files_do_not_matter(tmp_path, stock):
    search(bowl, tmp_path, stock, bowl, max_trials=3)
    for path in tmp_path.rglob("*.json"):
        path.write_text("")
    tuner = search(bowl, tmp_path, stock, bowl, max_trials=5)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["COMPLETED"] * 5
    assert all(json.loads(path.read_text()) for path in tmp_path.glob("p/trial_*/trial.json"))


def test_another_oracles_trials_are_taken_over(tmp_path):
    oracle = keras_tuner.oracles.RandomSearchOracle(max_trials=5, seed=1)
    StockTuner(oracle, bowl, hypermodel=bowl, directory=tmp_path, project_name="p").search(
        verbose=0
    )
    (tmp_path / "p/trial_1/trial.json").write_text("")
    tuner = search(bowl, tmp_path, declare=bowl, max_trials=7)
    assert list(tuner.oracle.trials) == ["0", "2", "3", "4", "4b", "5", "6"]
    assert all(tuner.oracle.trials[n].score == oracle.trials[n].score for n in "0234")


def test_another_oracles_inexact_steps_still_rank(tmp_path):
    def function(hp):
        return abs(hp.Float("rate", 1e-6, 1e-3, step=10, sampling="log") - 1e-4)

    oracle = keras_tuner.oracles.GridSearchOracle()
    place = {"directory": tmp_path, "project_name": "p"}
    StockTuner(oracle, function, hypermodel=function, **place).search(verbose=0)
    assert oracle.get_best_trials()[0].hyperparameters["rate"] != 1e-4
    assert make(function, tmp_path, declare=function).get_best_hyperparameters()[0]["rate"] == 1e-4


@pytest.mark.parametrize("bad", [math.nan, -math.inf, None])
def test_failures_neither_stop_the_search_nor_rank(tmp_path, bad):
    def function(hp):
        x = hp.Float("x", 0.0, 1.0)
        return x if x < 0.2 else bad + 0

    tuner = search(function, tmp_path, max_trials=30)
    best = tuner.oracle.get_best_trials(30)
    assert len(tried(tuner)) == 30 and 3 < len(best) < 10
    assert all(0 <= trial.score < 0.2 for trial in best)


@both_tuners
def test_a_bug_ends_the_search_with_its_error_and_costs_no_trials(tmp_path, stock):
    tuner = make(lambda hp: 1 / 0, tmp_path, stock, bowl, max_trials=20)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        tuner.search(verbose=0)
    assert len(tried(tuner)) == 6
    mended = search(bowl, tmp_path, stock, bowl, max_trials=8)
    assert len(mended.oracle.get_best_trials(10)) == 8


@both_tuners
def test_a_mended_search_keeps_names_that_only_its_failed_trials_declared(tmp_path, stock):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        search(lambda hp: bowl(hp) / 0, tmp_path, stock)
    mended = make(bowl, tmp_path, stock)
    assert "x" in mended.oracle.study.space.names
    mended.search(verbose=0)
    assert len(mended.oracle.get_best_trials(10)) == 10


def test_a_retry_forgets_the_nan(tmp_path):
    results = iter([math.nan, 0.5, 0.7])
    tuner = search(
        lambda hp: next(results), tmp_path, declare=bowl, max_trials=2, max_retries_per_trial=1
    )
    assert [trial.score for trial in tuner.oracle.trials.values()] == [0.5, 0.7]


def test_an_interrupted_trial_is_run_again(tmp_path):
    def interrupt(hp):
        raise KeyboardInterrupt

    first = make(interrupt, tmp_path, declare=bowl, max_trials=2)
    with pytest.raises(KeyboardInterrupt):
        first.search(verbose=0)
    second = search(bowl, tmp_path, declare=bowl, max_trials=2)
    assert [trial.status for trial in second.oracle.study.trials] == ["completed"] * 2


@both_tuners
def test_an_interrupted_trial_outlives_one_of_its_hyperparameters(tmp_path, stock):
    make(bowl, tmp_path, stock, bowl).oracle.create_trial("tuner0")

    def smaller(hp):
        return hp.Float("x", -1.0, 1.0)

    tuner = search(smaller, tmp_path, stock, smaller, max_trials=2)
    assert [trial.score for trial in tuner.oracle.trials.values()] == [p["x"] for p in tried(tuner)]


def test_a_late_default_between_the_steps_is_kept_and_may_be_best(tmp_path):
    def function(hp):
        return float(abs(hp.Int("batch", 32, 256, step=32, default=100) - 100))

    search(function, tmp_path, max_trials=3)
    best = make(function, tmp_path).get_best_hyperparameters(3)
    assert best[0]["batch"] == 100 and best[1]["batch"] % 32 == best[2]["batch"] % 32 == 0


def test_a_mended_default_reaches_the_trial_that_it_failed(tmp_path):
    fixed = {"hyperparameters": keras_tuner.HyperParameters(), "tune_new_entries": False}
    fixed["hyperparameters"].Boolean("deep")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        search(lambda hp: 1 / hp.Int("n", 0, 4), tmp_path, max_trials=1, **fixed)
    mended = search(lambda hp: 1 / hp.Int("n", 2, 4), tmp_path, max_trials=1, **fixed)
    assert mended.oracle.get_best_trials()[0].score == 0.5


def test_arrays_are_averaged_and_a_list_of_results_gives_an_error_bar(tmp_path):
    def folds(hp):
        return [{"val_loss": loss, "f1": np.array([loss, 0.0])} for loss in (1.0, 3.0)]

    (trial,) = search(folds, tmp_path, False, objective="val_loss").study.trials
    assert trial.metrics == {"val_loss": 2.0, "f1": 1.0}
    assert trial.standard_errors == pytest.approx({"val_loss": 1.0, "f1": 0.5})
    single = search(lambda hp: folds(hp)[0], tmp_path / "b", objective="val_loss")
    assert single.oracle.study.best().metrics["f1"] == 0.5
    with pytest.raises(TypeError, match="`directory` holds the search"):
        copy.deepcopy(single.oracle)


def test_an_error_leaves_the_oracle_unlocked():
    oracle = kr.BayesianOracle("val_loss", strategy=kr.strategies.Random())
    trial = oracle.create_trial("a")
    with pytest.raises(ValueError, match="val_loss"):
        oracle.update_trial(trial.trial_id, {"loss": 1.0})
    other = threading.Thread(target=oracle.update_trial, args=(trial.trial_id, {"val_loss": 1.0}))
    other.start()
    other.join(5)
    assert trial.metrics.get_best_value("val_loss") == 1.0


def test_a_list_of_objectives_is_not_a_sum(tmp_path):
    def function(hp):
        x = hp.Int("x", 0, 3)
        return {"error": [9.0, 5.0, 1.0, 2.0][x], "speed": [100.0, 50.0, 10.0, 5.0][x]}

    tuner = search(
        function, tmp_path, objective=[Objective("error", "min"), Objective("speed", "max")]
    )
    assert [t.parameters["x"] for t in tuner.oracle.study.pareto_front()] == [2, 1, 0]
    assert [hp["x"] for hp in tuner.get_best_hyperparameters(4)] == [2, 1, 0, 3]


def test_constraints_on_hyperparameters_and_metrics(tmp_path):
    def function(hp):
        a, b = hp.Int("a", 0, 5), hp.Int("b", 0, 5)
        return {"val_loss": -2.0 * a - b, "size": float(a), "other": 0.0}

    limits = ["a + b <= 5", "size <= 3"]
    tuner = search(
        function,
        tmp_path,
        declare=function,
        objective="val_loss",
        constraints=limits,
        max_trials=99,
    )
    assert len(tried(tuner)) == 21
    assert tuner.get_best_hyperparameters()[0].values == {"a": 3, "b": 2}


def test_a_fidelity_reaches_the_study(tmp_path):
    def function(hp):
        return hp.Float("x", 0.0, 1.0) + 1 / hp.Int("epochs", 1, 3)

    tuner = search(function, tmp_path, fidelity="epochs")
    assert tuner.oracle.study.space.fidelity.target == 3
    assert tuner.get_best_hyperparameters()[0]["epochs"] == 3
    with pytest.raises(RuntimeError, match="`fidelity` must name"):
        search(function, tmp_path / "b", fidelity="epoch")


def test_initial_points_come_before_the_strategy(tmp_path):
    calls = []
    search(
        bowl,
        tmp_path,
        declare=bowl,
        max_trials=6,
        num_initial_points=4,
        strategy=lambda request: calls.append(len(request.trials)) or [],
    )
    assert calls == [4, 5]


def test_bad_arguments_fail_early(tmp_path):
    with pytest.raises(ValueError, match="max_trials"):
        kr.BayesianOracle("val_loss", max_trials=0)
    with pytest.raises(ValueError, match="'min' or 'max'"):
        kr.BayesianOracle(Objective("loss", "down"))
    with pytest.raises(ValueError, match="mounted file system"):
        make(bowl, "ram://runs")
