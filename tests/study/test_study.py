import copy
import logging
import math
from concurrent.futures import ThreadPoolExecutor

import keras_tuner
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings

import keras_revopt as kr
from tests.records.spaces import every_configuration, spaces
from tests.study.searches import N, X, bowl, drifting, make, run


def advance(study, count, function=bowl):
    for _ in range(count):
        (trial,) = study.ask()
        study.tell(trial, function(trial.parameters))
    return study


def test_ask_tell_fail_and_attach():
    study = make(constraints=["latency <= 20"])
    assert study.best() is None and study.pareto_front() == []
    trials = study.ask(4)
    study.tell(trials[0], {"loss": np.float32(0.5), "latency": (tf.constant(18.0), 0.5)})
    study.tell(1, {"loss": 0.1, "latency": 21})
    study.fail(trials[2], MemoryError("out of memory"))
    attached = study.attach({"x": 0, "n": np.int64(2)}, {"loss": 0.7, "latency": 1})
    statuses = [trial.status for trial in study.trials]
    assert statuses == ["completed", "completed", "failed", "running", "completed"]
    assert (attached.number, attached.parameters) == (4, {"x": 0.0, "n": 2})
    best = study.best()
    assert (best.number, best.metrics) == (0, {"loss": 0.5, "latency": 18.0})
    assert best.standard_errors == {"latency": 0.5}
    assert study.trials[2].message == "out of memory"


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_result_that_is_not_finite_fails_and_is_never_best(tmp_path, bad):
    study = make(directory=tmp_path)
    first, second = study.ask(2)
    assert study.tell(first, bad).status == "failed"
    assert study.best() is None
    study.tell(second, 1e300)
    assert kr.Study.load(tmp_path).best().number == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.tell(0, 2.0), "already ended"),
        (lambda s: s.fail(0), "already ended"),
        (lambda s: s.tell(7, 2.0), "Unknown trial 7"),
        (lambda s: s.tell(-1, 2.0), "Unknown trial -1"),
        (lambda s: s.tell(make(seed=5).ask(2)[1], 2.0), "another study"),
        (lambda s: s.tell(1, {"los": 2.0}), r"Unknown metrics \['los'\]"),
        (lambda s: s.tell(1, {}), "Missing metrics"),
        (lambda s: s.tell(1, "2.0"), "must be a number"),
        (lambda s: s.tell(1, None), "must be a number"),
        (lambda s: s.tell(1, [2.0, 0.9]), "Received the list"),
        (lambda s: s.attach({"x": 0.0, "n": 1, "loss": 1.0}, gradients={"x": 1.0}), "apart"),
        (lambda s: s.attach("results.csv"), "read a file with pandas"),
        (lambda s: s.update(constraints=["x/n <= 1"]), "cannot divide"),
        (copy.deepcopy, "Study.load"),
        (lambda s: s.tell(1, (2.0, -1)), "standard error"),
        (lambda s: s.tell(1, 2.0, {"loss": {"y": 1.0}}), "unknown parameter 'y'"),
        (lambda s: s.tell(1, 2.0, {"loss": {"n": 1.0}}), "discrete parameter 'n'"),
        (lambda s: s.tell(1, 2.0, {"size": {"x": 1.0}}), "unknown metric 'size'"),
        (lambda s: s.tell(1, 2.0, [1.0]), "`gradients` has the form"),
        (lambda s: s.tell(1, 2.0, extras={"model": object()}), "only JSON"),
        (lambda s: s.attach({"x": 2.0, "n": 1}, 1.0), "from -1.0 to 1.0"),
        (lambda s: s.attach({"x": 0.0, "n": 1.5}, 1.0), "an integer"),
        (lambda s: s.attach({"x": 0.0}, 1.0), "'n' is missing"),
        (lambda s: s.attach({"x": 0.0, "n": 1, "y": 1}, 1.0), "Unknown parameters"),
        (lambda s: s.predict([{"x": 5.0, "n": 1}]), "from -1.0 to 1.0"),
        (lambda s: s.update(constraints=["x + n >= 6"]), "No values"),
        (lambda s: s.update(constraints=["x + m <= 6"]), "'m' to be a numeric parameter"),
        (lambda s: s.update(objectives={"loss": "down"}), "'min' or 'max'"),
        (lambda s: s.update(objectives={"x": "min"}), "both a parameter and a metric"),
        (lambda s: s.update(parameters=[X | {"name": "y"}]), "share no parameter"),
        (lambda s: s.update(sed=1), r"update\(\) takes"),
        (lambda s: s.report(1, math.nan, 1.0), "Steps must increase"),
        (lambda s: s.ask(-1), "`count` must be an integer"),
        (lambda s: s.ask(10**9), "at most 100,000"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_changes_nothing(tmp_path, call, message):
    study = advance(make(directory=tmp_path), 1)
    study.ask()
    before = (tmp_path / "study.db").read_bytes(), study.trials, repr(study.space)
    with pytest.raises((ValueError, TypeError), match=message):
        call(study)
    assert ((tmp_path / "study.db").read_bytes(), study.trials, repr(study.space)) == before
    assert study.tell(1, 2.0).status == "completed"


def test_bad_arguments_make_no_directory(tmp_path):
    for arguments, message in (
        ({"constraints": ["x >= 2"]}, "No values"),
        ({"strategy": kr.strategies.Sobol}, "`strategy` must be"),
        ({"seed": -1}, "`seed` must be"),
        ({"related": [make()] * 21}, "at most 20 related"),
        ({"related": make([X])}, "the same parameters"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            make(directory=tmp_path / "new", **arguments)
        assert not (tmp_path / "new").exists()


@settings(max_examples=20)
@given(spaces(finite=True))
def test_nothing_repeats_and_a_finite_space_ends(parameters):
    def stubborn(request):
        return np.zeros((request.count, request.space.width))

    study, tried = make(parameters, strategy=stubborn), []
    while trials := study.ask(40):
        tried += [repr(trial.parameters) for trial in trials]
    assert len(tried) == len(set(tried)) == len(every_configuration(parameters))


@pytest.mark.parametrize("strategy", [kr.strategies.Sobol(), drifting])
def test_constraints_hold_after_rounding(strategy):
    study = advance(make(constraints=["2 * x + n <= 1.5", "x >= -0.9"], strategy=strategy), 60)
    values = np.array([[t.parameters["x"], t.parameters["n"]] for t in study.trials])
    assert (values @ [2, 1] <= 1.5).all() and (values[:, 0] >= -0.9).all()


def test_a_strategy_may_return_dictionaries_but_not_nonsense():
    study = make(strategy=lambda request: [{"x": 0.25, "n": 3}])
    assert study.ask(2)[0].parameters == {"x": 0.25, "n": 3}
    with pytest.raises(ValueError, match=r"shape \[count, 2\]"):
        make(strategy=lambda request: np.zeros(5)).ask()


def test_a_strategy_that_raises_leaves_no_trace():
    def fragile(request):
        request.state["calls"] = request.state.get("calls", 0) + 1
        if request.count == 2:
            raise ZeroDivisionError
        return [{"x": request.state["calls"] / 10, "n": 1}]

    study = make(strategy=fragile)
    study.ask()
    with pytest.raises(ZeroDivisionError):
        study.ask(2)
    assert [(t.number, t.parameters["x"]) for t in study.ask()] == [(1, 0.2)]


def test_the_space_and_the_goal_may_change_and_the_data_stay(tmp_path):
    study = advance(
        make(directory=tmp_path, metrics=["size"]), 20, lambda p: {"loss": p["x"], "size": p["n"]}
    )
    before = study.trials
    narrowed = make([X | {"bounds": [0.0, 3.0]}, N], directory=tmp_path)
    assert narrowed.trials == before
    assert narrowed.best().metrics["loss"] == min(
        x for t in before if (x := t.parameters["x"]) >= 0
    )
    later = [trial.parameters["x"] for trial in study.ask(20)]  # The first object follows.
    assert min(later) >= 0 and max(later) > 1
    study.update(objectives={"size": "max"}, parameters=[X, N, X | {"name": "y"}])
    assert study.best().metrics["size"] == 4 and "y" in study.ask()[0].parameters


def test_gradients_are_kept_and_reach_strategies_in_cube_units(tmp_path):
    rate = {"name": "rate", "type": "range", "bounds": [1e-4, 1.0], "log_scale": True}
    study = make([rate, X, N], directory=tmp_path)
    study.attach({"rate": 0.01, "x": 0.5, "n": 1}, 1.0, {"loss": {"rate": 3.0, "x": -2.0}})
    study.attach({"rate": 0.1, "x": 0.5, "n": 1}, 1.0, {"rate": math.inf, "x": tf.constant(1.0)})
    study.attach({"rate": 1.0, "x": 0.5, "n": 1}, 1.0)
    loaded = kr.Study.load(tmp_path)
    assert loaded.trials[0].gradients == {"loss": {"rate": 3.0, "x": -2.0}}
    np.testing.assert_allclose(
        loaded.history().gradients("loss"),
        [[3 * 0.01 * math.log(1e4), -4, np.nan], [np.nan, 2, np.nan], [np.nan] * 3],
    )


def test_the_pareto_front_is_feasible_and_follows_the_directions():
    study = make(objectives={"error": "min", "speed": "max"}, constraints=["size <= 1"])
    for error, speed, size in [(1, 1, 0), (2, 3, 0), (3, 2, 0), (0, 9, 2)]:
        study.attach({"x": 0.0, "n": 1}, {"error": error, "speed": speed, "size": size})
    assert [trial.number for trial in study.pareto_front()] == [0, 1]


def test_a_stopped_trial_keeps_its_curve_and_is_never_best():
    study = advance(make(), 1)
    (trial,) = study.ask()
    study.report(trial, 1, -1.0)
    study.report(trial, 2, {"loss": -2.0})
    stopped = study.stop(trial)
    assert stopped.curve == [(1, {"loss": -1.0}), (2, {"loss": -2.0})]
    assert stopped.metrics == {"loss": -2.0} and study.best().number == 0
    (diverged,) = study.ask()
    study.report(diverged, 1, math.inf)
    assert study.stop(diverged).status == "failed"


def test_keras_tuners_hyperparameters_are_a_space():
    hp = keras_tuner.HyperParameters()
    hp.Boolean("deep")
    hp.Int("layers", 2, 3, parent_name="deep", parent_values=[True])
    tried = [trial.parameters for trial in make(hp).ask(9)]
    assert len(tried) == 3 and {"deep": False} in tried and {"deep": True, "layers": 3} in tried


def test_changing_a_returned_trial_does_not_change_the_study():
    study = make()
    (trial,) = study.ask()
    trial.parameters.pop("n")
    study.tell(trial, 1.0).metrics.clear()
    study.best().parameters.clear()
    assert set(study.trials[0].parameters) == {"x", "n"} and study.trials[0].metrics


def test_threads_share_a_study():
    study = make()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: advance(study, 25), range(4)))
    assert [t.metrics["loss"] for t in study.trials] == [bowl(t.parameters) for t in study.trials]
    assert len(study.trials) == 100


def test_reprs_and_logging(caplog, capsys):
    study = make(strategy=lambda request: [{"x": 0.5, "n": 2}])
    with caplog.at_level(logging.INFO, "keras_revopt"):
        trial = study.tell(study.ask()[0], 0.25)
    assert repr(study) == "Study(['x', 'n'], {'loss': 'min'}, 1 trials)"
    assert (
        repr(trial) == "Trial(0, completed, parameters={'x': 0.5, 'n': 2}, metrics={'loss': 0.25})"
    )
    assert "Trial 0 completed" in caplog.text and capsys.readouterr() == ("", "")


def test_reading_a_study_imports_no_tensorflow(tmp_path):
    advance(make(directory=tmp_path), 2)
    code = "print(kr.Study.load(sys.argv[1]).best().status, 'tensorflow' in sys.modules)"
    assert run(code, tmp_path).split() == ["completed", "False"]


def test_the_default_strategy_resumes_exactly_in_either_direction(tmp_path):
    whole = advance(make(strategy=None), 9)
    for _ in range(9):
        mirrored = make(objectives={"gain": "max"}, strategy=None, directory=tmp_path)
        advance(mirrored, 1, lambda p: -bowl(p))
    assert [t.parameters for t in mirrored.trials] == [t.parameters for t in whole.trials]


def test_the_best_predicted_sees_through_a_lucky_result():
    study, random = make([X], strategy=None), np.random.default_rng(0)
    for x in np.linspace(-1, 1, 31):
        study.attach({"x": x}, (x**2 + 0.02 * random.normal(), 0.02))
    study.attach({"x": 0.9}, (-0.2, 1.0))
    assert study.best().parameters == {"x": 0.9}
    assert abs(study.best_predicted().parameters["x"]) < 0.2
    mean, deviation = study.predict([{"x": 0.5}, {"x": -0.7}])["loss"]
    assert mean == pytest.approx([0.25, 0.49], abs=0.05) and (deviation < 0.05).all()
