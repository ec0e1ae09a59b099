"""Killed tuners, and a chief with workers on this machine."""

import random
import socket
import time

import pytest

import keras_revopt as kr
from keras_revopt.tuner.workers import Roster
from tests.tuner import regression
from tests.tuner.tuners import PROCESSES, bowl, search, search_bowl, take_part


@pytest.fixture
def start():
    started = []

    def start(function, *arguments):
        started.append(PROCESSES.Process(target=function, args=arguments))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finish(*processes):
    for process in processes:
        process.join(120)
        assert process.exitcode == 0


def outcomes(directory):
    try:
        trials = kr.Study.load(directory / "p", read_only=True).trials
    except FileNotFoundError:
        return []
    return [(trial.parameters, trial.status, trial.metrics) for trial in trials]


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "ours"])
def test_a_search_killed_again_and_again_equals_an_unbroken_one(tmp_path, start, stock):
    random.seed(0)
    for reached in (1, 8, 16, 24, 32):
        process = start(search_bowl, tmp_path / "killed", 50, stock)
        wait_for(lambda reached=reached: len(outcomes(tmp_path / "killed")) >= reached)
        time.sleep(random.random() * 0.005)
        process.kill()
        process.join()
    search(bowl, tmp_path / "killed", stock, max_trials=50)
    search(bowl, tmp_path / "whole", stock, max_trials=50)
    assert outcomes(tmp_path / "killed") == outcomes(tmp_path / "whole")


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "ours"])
def test_a_dead_workers_trial_is_run_by_another_and_the_chief_exits(tmp_path, start, port, stock):
    chief = start(take_part, "chief", port, tmp_path, stock)
    doomed = start(take_part, "tuner0", port, tmp_path, stock, "hang")
    wait_for((tmp_path / "tuner0.began").exists)
    survivor = start(take_part, "tuner1", port, tmp_path, stock)
    wait_for(lambda: [status for _, status, _ in outcomes(tmp_path)].count("completed") == 7)
    time.sleep(2)  # longer than the timeout: a slow worker keeps its trial
    assert outcomes(tmp_path)[0][1] == "running"
    doomed.kill()
    finish(survivor, chief)
    assert [status for _, status, _ in outcomes(tmp_path)] == ["completed"] * 8
    for parameters, _, metrics in outcomes(tmp_path):
        late = parameters["late"] / 1000 if parameters["deep"] else 0
        assert metrics["default_objective"] == (parameters["x"] - 0.3) ** 2 + late


def test_a_workers_bug_ends_the_chief_with_the_real_error(tmp_path, start, port):
    chief = start(take_part, "chief", port, tmp_path, False)
    finish(start(take_part, "tuner0", port, tmp_path, False, "raise"), chief)
    assert "ZeroDivisionError: the real cause" in (tmp_path / "chief.error").read_text()
    assert len(outcomes(tmp_path)) == 6


def test_gradients_cross_from_a_worker_to_the_chief(tmp_path, start, port):
    finish(*[start(regression.take_part, role, port, tmp_path) for role in ("chief", "tuner0")])
    tuner = regression.make(tmp_path)
    assert len(tuner.study.trials) == 2
    for trial in tuner.study.trials:
        regression.check(trial)
    regression.check_best_model(tuner)


def test_the_chiefs_own_busy_time_does_not_count_against_workers():
    roster = Roster(timeout=0.01)
    roster.hear("a", heartbeat=True)
    time.sleep(0.02)
    assert roster.silent({"a"}) == ["a"]
    roster.excuse(60)
    assert roster.silent({"a"}) == []
