import math
import multiprocessing
import os
import threading
import time
from concurrent import futures

import pytest

import keras_revopt as kr
from tests.study.searches import N, X, bowl, optimize, slow_bowl

SPAWN = multiprocessing.get_context("spawn")


def is_whole(study, count):
    results = [trial.metrics.get("objective") for trial in study.trials]
    return len(results) == count and results == [bowl(t.parameters) for t in study.trials]


def test_the_booth_function(capsys):
    best, (means, covariances), study, model = kr.optimize(
        [{"name": name, "type": "range", "bounds": [-10.0, 10.0]} for name in ("x1", "x2")],
        lambda p: (p["x1"] + 2 * p["x2"] - 7) ** 2 + (2 * p["x1"] + p["x2"] - 5) ** 2,
        minimize=True,
        total_trials=25,
        seed=0,
    )
    assert best == pytest.approx({"x1": 1, "x2": 3}, abs=1) and len(study.trials) == 25
    assert means == study.best().metrics and list(covariances) == ["objective"]
    assert model.predict([best])["objective"].mean[0] == pytest.approx(means["objective"], abs=2)
    printed = capsys.readouterr()
    assert "25/25" in printed.err and not printed.out


def test_it_maximizes_by_default_and_can_be_silent(capsys):
    _, (means, _), study, _ = optimize(minimize=None)
    assert means["objective"] == max(trial.metrics["objective"] for trial in study.trials)
    assert capsys.readouterr() == ("", "")


def test_errors_gradients_and_further_metrics_are_recorded():
    def function(p):
        return {"loss": (bowl(p), 0.5), "size": p["n"]}, {"loss": {"x": 2 * (p["x"] - 0.3)}}

    best, (means, covariances), study, _ = optimize(function, objective_name="loss")
    assert means["size"] == best["n"] and covariances["loss"] == {"loss": 0.25}
    assert study.best().gradients == {"loss": {"x": 2 * (best["x"] - 0.3)}}


def test_there_is_no_best_when_no_trial_is_feasible():
    found = optimize(lambda p: {"objective": 0.0, "size": 2.0}, constraints=["size <= 1"])
    assert found[:2] == (None, None)


def test_failures_in_part_of_the_space_do_not_end_the_search():
    def function(p):
        return [math.nan, bowl(p), math.inf][p["n"] - 1]  # and an IndexError

    best, _, study, _ = optimize(function, total_trials=40, strategy=kr.strategies.Random())
    assert best["n"] == 2 and len(study.trials) == 40
    assert all((t.status == "failed") == (t.parameters["n"] != 2) for t in study.trials)
    assert any("IndexError" in (trial.message or "") for trial in study.trials)


@pytest.mark.parametrize(("total", "spent"), [(100, 6), (3, 3)])
def test_a_bug_ends_it_early_with_the_real_error_and_costs_no_trials(tmp_path, total, spent):
    with pytest.raises(KeyError, match="typo"):
        optimize(lambda p: p["typo"], total_trials=total, directory=tmp_path)
    assert len(kr.Study.load(tmp_path).trials) == spent
    assert is_whole(optimize(total_trials=8, directory=tmp_path)[2], 8)


@pytest.mark.parametrize("mended", [X | {"bounds": [2.0, 3.0]}, X | {"name": "y"}])
def test_a_bug_in_the_space_costs_no_trials_either(tmp_path, mended):
    shared = {"total_trials": 4, "directory": tmp_path, "strategy": kr.strategies.Random()}
    with pytest.raises(ZeroDivisionError):
        kr.optimize([X], lambda p: 1 / 0, **shared)
    for _ in range(2):
        study = kr.optimize([mended], lambda p: p[mended["name"]], **shared)[2]
        assert [trial.status for trial in study.trials] == ["stopped"] * 4 + ["completed"] * 4


def test_an_unfinished_trial_and_the_best_one_follow_a_changed_space(tmp_path):
    shared = {"directory": tmp_path, "strategy": kr.strategies.Random()}
    earlier = kr.Study([X, N], {"objective": "max"}, **shared)
    first, second = earlier.ask(2)
    earlier.tell(first, 9.0)
    changed, calls = [X, X | {"name": "y", "default": 0.5}], []
    best, _, study, _ = kr.optimize(
        changed, lambda p: calls.append(p) or 0.0, total_trials=2, **shared
    )
    assert calls == [{"x": second.parameters["x"], "y": 0.5}]
    assert best == {"x": first.parameters["x"], "y": 0.5}
    assert list(study.to_dataframe()["y"]) == [0.5, 0.5]


def test_nothing_but_nan_is_an_error():
    with pytest.raises(RuntimeError, match="No trial gave a finite result"):
        optimize(lambda p: math.nan, total_trials=100)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_after_ctrl_c_it_goes_on_as_if_unbroken(tmp_path, batch_size):
    calls = iter(range(100))

    def interrupted(p):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return bowl(p)

    with pytest.raises(KeyboardInterrupt):
        optimize(interrupted, directory=tmp_path, batch_size=batch_size)
    resumed = optimize(interrupted, directory=tmp_path, batch_size=batch_size)[2]
    assert resumed.trials == optimize(batch_size=batch_size)[2].trials
    assert next(calls) == 21


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"total_trials": 0}, "`total_trials` must be"),
        ({"objectives": {"a": "min"}}, "not both"),
        ({"minimize": "max"}, "True or False"),
        ({"random_seed": 1}, "Use `seed`"),
        ({"outcome_constraints": []}, "Use `constraints`"),
        ({"executor": 4}, "concurrent.futures executor"),
        ({"function": lambda p: None}, "must be a number"),
        ({"function": lambda p: {"loss": 1.0}}, "`objective_name`"),
        ({"function": 3}, "must be callable"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimize(**arguments)


def test_a_slow_trial_keeps_no_other_worker_waiting():
    calls, others_done = iter(range(100)), threading.Event()

    def function(p):
        call = next(calls)
        if call == 11:
            others_done.set()
        assert call or others_done.wait(30)
        return bowl(p)

    with futures.ThreadPoolExecutor(2) as pool:
        assert is_whole(optimize(function, executor=pool, total_trials=12)[2], 12)


def test_every_worker_is_used():
    together = threading.Barrier(4, timeout=30)
    with futures.ThreadPoolExecutor(4) as pool:
        study = optimize(lambda p: 0 * together.wait() + bowl(p), executor=pool, total_trials=8)[2]
    assert is_whole(study, 8)


def test_two_searches_in_one_process_share_a_directory(tmp_path):
    calls = []

    def search(delay):
        time.sleep(delay)
        optimize(lambda p: calls.append(p) or slow_bowl(p), directory=tmp_path, total_trials=30)

    with futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(search, [0, 0.1]))
    assert is_whole(kr.Study.load(tmp_path), 30) and len(calls) == 30


def test_a_process_pool_and_one_that_breaks(tmp_path):
    with futures.ProcessPoolExecutor(2, SPAWN) as pool:
        assert is_whole(optimize(slow_bowl, executor=pool, directory=tmp_path)[2], 20)
        pool.submit(os._exit, 1).exception()
        with pytest.raises(futures.BrokenExecutor):
            optimize(executor=pool, directory=tmp_path, total_trials=25)
    assert is_whole(optimize(directory=tmp_path, total_trials=25)[2], 25)


def test_a_local_dask_cluster():
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        best, _, study, _ = kr.optimize(
            [X, N],
            lambda p: time.sleep(0.05) or {"objective": p["x"], "process": os.getpid()},
            executor=client.get_executor(),
            strategy=kr.strategies.Random(),
            verbose=0,
        )
    assert best["x"] == max(trial.parameters["x"] for trial in study.trials)
    assert len({trial.metrics["process"] for trial in study.trials} - {os.getpid()}) == 2
