import keras
import keras_tuner
import numpy as np
import pytest

import keras_revopt as kr
from keras_revopt.strategies import Sobol
from keras_revopt.strategies.stopping import final_values
from tests.strategies.searches import SQUARE, between, bowl

STEPS = np.arange(1, 21)


def curve(end, speed=1.0):
    return end + np.exp(-0.3 * speed * STEPS)


def run(study, curves, patient=False, steps=STEPS, **more):
    """Runs a trial with these curves by metric, and returns how many steps it took."""
    (trial,) = study.ask()
    curves = curves(trial.parameters) if callable(curves) else curves
    curves = curves if isinstance(curves, dict) else {"loss": curves}
    for taken, step in enumerate(steps, 1):
        metrics = {name: values[taken - 1] for name, values in curves.items()}
        study.report(trial, step, metrics)
        if not patient and taken < len(steps) and study.should_stop(trial):
            study.stop(trial)
            return taken
    study.tell(trial, metrics | more)
    return taken


def new(objectives=None, *constraints):
    return kr.Study(SQUARE, objectives or {"loss": "min"}, constraints, seed=0, strategy=Sobol())


@pytest.mark.parametrize(("sign", "unit", "first"), [(1, 1, 1), (-1, 1, 0), (1, 1e-6, 500)])
def test_only_hopeless_curves_stop_whatever_the_units(sign, unit, first):
    study, steps = new({"loss": "min" if sign > 0 else "max"}), first + 7 * (STEPS - 1)

    def taken(end, **options):
        return run(study, sign * unit * (curve(end) - 3), steps=steps, **options)

    assert taken(0.9) == 20  # there is nothing to compare it with
    assert [taken(end, patient=True) for end in (0.5, 0.3)] == [20, 20]
    assert taken(1.0) == 2
    assert taken(0.29) == 20
    assert study.best().number == 4


def test_a_slow_starter_goes_on_once_such_curves_have_been_seen_to_win():
    study = new()
    for end, speed in ((0.5, 3.0), (0.45, 3.0), (0.3, 0.6), (0.25, 0.6), (0.5, 2.5)):
        run(study, curve(end, speed), patient=True)
    assert run(study, curve(0.15, 0.5)) == 20


def test_the_model_gets_a_stopped_trials_likely_end():
    study = new()
    for end in (0.2, 0.3, 0.4, 0.6, 0.7, 0.8):
        run(study, curve(end), patient=True)
    assert run(study, curve(0.5)) < 5
    stopped = study.trials[6]
    assert stopped.status == "stopped" and stopped.metrics["loss"] > 0.8
    assert final_values(study.history(), "loss")[6] == pytest.approx(0.5, abs=0.07)
    assert study.predict([stopped.parameters])["loss"].mean == pytest.approx(0.5, abs=0.1)


def test_an_infeasible_or_partial_winner_stops_nothing():
    study = new(None, "size <= 1")
    run(study, curve(0.1), size=2)
    assert run(study, curve(0.9), size=0) == 20
    assert run(study, curve(2.0), size=0) < 5

    study = new({"loss": "min", "other": "min"})
    run(study, {"loss": curve(0.1), "other": curve(0.5)})
    assert run(study, {"loss": curve(0.9), "other": curve(0.1)}) == 20
    assert run(study, {"loss": curve(0.9), "other": curve(0.9)}) == 2
    assert run(study, {"loss": curve(0.9)}, other=0.0) == 20  # its `other` is not known yet


def test_a_diverged_curve_stops_and_fails():
    study = new()
    run(study, curve(0.1))
    assert run(study, np.full(20, np.nan)) == 2
    assert study.trials[1].status == "failed"


def test_a_search_that_stops_trials_still_finds_the_optimum():
    study = kr.Study(SQUARE, {"loss": "min"}, seed=0)
    taken = [run(study, lambda p: curve(bowl(p)) * (1 + p["x"] / STEPS)) for _ in range(16)]
    assert bowl(study.best().parameters) < 0.003
    assert sum(count < 5 for count in taken) >= 3


def test_stopped_trials_are_not_repeated_while_the_best_may_be_infeasible():
    study = kr.Study(SQUARE, {"loss": "min"}, ["latency <= 20"], seed=0)
    for _ in range(16):  # the first trial is on the limit, which stopped trials never report
        (trial,) = study.ask()
        x, y = trial.parameters.values()
        for step in STEPS:
            metrics = {"loss": (x - 0.8) ** 2 + (y - 0.7) ** 2 + 0.3 / step}
            study.report(trial, step, metrics)
            if step < STEPS[-1] and study.should_stop(trial):
                study.stop(trial)
                break
        else:
            study.tell(trial, metrics | {"latency": 10 + 15 * x + 5 * y})
    assert study.best().metrics["loss"] < 0.14  # 0.145 at first, and 0.136 at best


def test_the_tuner_stops_real_keras_trials(tmp_path):
    x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
    rates = iter([0.1, 1e-4, 0.15])

    def build(hp):
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, None, True, "zeros")])
        model.compile(keras.optimizers.SGD(hp.Float("rate", 1e-4, 0.2)), "mse")
        return model

    tuner = kr.BayesianTuner(
        build,
        keras_tuner.Objective("loss", "min"),
        3,
        early_stopping=True,
        strategy=lambda request: [{"rate": next(rates)}],
        directory=tmp_path,
    )
    tuner.search(x, x.sum(1), epochs=8, batch_size=64, verbose=0)
    assert [len(trial.curve) for trial in tuner.study.trials] == [8, 2, 8]
    assert [trial.status for trial in tuner.study.trials] == ["completed", "stopped", "completed"]


def test_cheap_trials_are_never_stopped():
    parameters = [between("x"), between("epochs", 1, 20, is_fidelity=True)]
    plan = iter([{"x": 0.1, "epochs": 20}, {"x": 0.2, "epochs": 6}, {"x": 0.3, "epochs": 20}])
    study = kr.Study(parameters, {"loss": "min"}, strategy=lambda request: [next(plan)])
    run(study, curve(0.1))
    assert run(study, curve(2.0), steps=STEPS[:6]) == 6
    assert run(study, curve(2.0)) == 2
