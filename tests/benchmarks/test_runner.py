import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import rankdata

import keras_revopt as kr
from keras_revopt import benchmarks
from keras_revopt.benchmarks import Problem, Run
from keras_revopt.benchmarks.comparison import median_interval
from keras_revopt.benchmarks.problem import between, floats

LINE = Problem("line", floats([(0, 10)]), lambda p: p["x1"], trials=4, optimum=1.0)
RANDOM = {"random": kr.strategies.Random()}


def run(*arguments, **options):
    return benchmarks.run(*arguments, **{"verbose": 0, **options})


def scripted(values, log):
    """A searcher class that tries these values, and logs its calls."""

    class Scripted:
        def __init__(self, problem, seed):
            self.left = list(values)

        def ask(self, count):
            log.append(count)
            return [{"x1": self.left.pop(0)} for _ in self.left[:count]]

        def tell(self, metrics, gradients):
            log.append(metrics)

    return {"scripted": Scripted}


def test_regret_is_noise_free_while_the_method_sees_noise():
    log = []
    (result,) = run([replace(LINE, noise={"loss": 1.0})], scripted([5, 7, 2, 3], log), seeds=1)
    assert list(result.regrets) == [4, 4, 1, 1]
    errors = np.array([told["loss"] for told in log[1::2]]) - [5, 7, 2, 3]
    assert 0.2 < errors.std() < 3
    assert len(result.seconds) == 4


def test_infeasible_and_failed_trials_never_count_and_test_losses_stay_hidden():
    def function(p):
        return {
            "loss": math.nan if p["x1"] == 6 else p["x1"],
            "room": -p["x1"],
            "test": 10 * p["x1"],
        }

    log = []
    problem = replace(LINE, function=function, limits={"room": -3.0})
    (result,) = run([problem], scripted([2, 6, 5, 1], log), seeds=1)
    assert list(result.regrets) == [math.inf, math.inf, 4, 4]
    assert result.test_losses[-1] == 50
    assert set(log[1]) == {"loss", "room"}


def test_regret_of_two_objectives_is_missing_hypervolume():
    problem = replace(
        LINE,
        function=lambda p: {"a": p["x1"], "b": 4 - p["x1"]},
        objectives=("a", "b"),
        reference=(4, 4),
        optimum=8.0,
    )
    (result,) = run([problem], scripted([9, 1, 3, 2], []), seeds=1)
    assert list(result.regrets) == [8, 5, 3, 2]


def test_batches_are_asked_whole_and_keep_to_the_budget():
    log = []
    run([LINE], scripted(range(9), log), seeds=1, batch_size=3)
    assert log == [3, {"loss": 0}, {"loss": 1}, {"loss": 2}, 1, {"loss": 3}]


def test_a_finite_space_ends_the_run():
    (result,) = run([replace(LINE, parameters=[between("x1", 1, 2)])], RANDOM, seeds=1)
    assert (len(result.seconds), result.regrets[-1]) == (2, 0)


def test_a_study_is_told_gradients_and_each_run_has_its_own_strategy():
    seen = []

    class Counting:
        calls = 0

        def __call__(self, request):
            self.calls += 1
            seen.append((self.calls, [trial.gradients for trial in request.trials]))
            return request.space.sample(1, request.seed)

    slope = {"loss": {"x1": 1.0}}
    problem = replace(LINE, trials=2, with_gradients=lambda p: ({"loss": p["x1"]}, slope))
    run([problem], {"mine": Counting()}, seeds=2)
    assert seen == [(1, []), (2, [slope])] * 2


def test_the_default_strategy_beats_random_search():
    problem = Problem("bowl", floats([(0, 1)] * 2), lambda p: (p["x1"] - 0.2) ** 2 + p["x2"], 12)
    runs = run([problem], {"default": None, **RANDOM}, seeds=2)
    assert benchmarks.mean_ranks(runs) == {"default": 1, "random": 2}


def test_resuming_after_a_kill_at_any_byte(tmp_path):
    path, calls = tmp_path / "results.jsonl", []
    problem = replace(LINE, trials=1, function=lambda p: calls.append(p) or p["x1"])
    whole = run([problem], RANDOM, 2, path, timed=False)
    first, second = path.read_bytes().splitlines(keepends=True)
    for cut in range(len(second) - 1):
        path.write_bytes(first + second[:cut])
        calls.clear()
        assert run([problem], RANDOM, 2, path, timed=False) == whole == benchmarks.load(path)
        assert len(calls) == 1


def test_another_budget_is_another_run(tmp_path):
    path = tmp_path / "results.jsonl"
    run([LINE], RANDOM, 1, path)
    assert run([replace(LINE, trials=6)], RANDOM, 1, path)[0].regrets.shape == (6,)


def test_results_saved_again_by_an_editor(tmp_path):
    path = tmp_path / "results.jsonl"
    runs = run([LINE], RANDOM, 2, path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert benchmarks.load(path) == runs
    assert run([LINE], RANDOM, 3, path) == benchmarks.load(path)


def test_the_first_format_opens_and_a_newer_one_is_refused(tmp_path):
    path = tmp_path / "results.jsonl"
    line = '{"format":1,"problem":"p","method":"m","seed":0,"trials":2,"improvements":[[2,0.5]]}'
    path.write_text(line)
    assert list(benchmarks.load(path)[0].regrets) == [math.inf, 0.5]
    path.write_text(line.replace(":1,", ":2,"))
    with pytest.raises(ValueError, match="Upgrade"):
        benchmarks.load(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([LINE], {"class": kr.strategies.Sobol}), "must be a strategy"),
        (([LINE], [None]), "maps names"),
        (([LINE, LINE], RANDOM), "name of its own"),
        (([LINE], RANDOM, 0), "at least one seed"),
        (([LINE], RANDOM, 1, None, 0), "batch size"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(*arguments)


def test_ranks_match_scipy_and_use_only_shared_seeds():
    regrets = np.random.default_rng(0).integers(3, size=(8, 3))
    runs = [
        Run("p", method, seed, 3, improvements=[[1, 9.0], [3, float(regrets[seed, i])]])
        for seed in range(8)
        for i, method in enumerate("abc")
    ]
    runs.append(Run("p", "a", 99, 3))
    expected = rankdata(regrets, axis=1).mean(axis=0)
    assert list(benchmarks.mean_ranks(runs).values()) == pytest.approx(expected)
    assert set(benchmarks.mean_ranks(runs, 1 / 3).values()) == {2.0}


def test_intervals_hold_the_true_median_about_nine_times_in_ten():
    _, low, high = median_interval(np.random.default_rng(0).normal(size=(15, 300)))
    assert 0.83 < np.mean((low < 0) & (high > 0)) < 0.95


def test_table_plot_and_trials_to_a_target():
    runs = [Run("p", "<b>", seed, 3, improvements=[[2, 4.0], [3, 1.0 + seed]]) for seed in range(3)]
    assert "| 2 (1 to 3) |" in benchmarks.table(runs)
    band, line = benchmarks.plot(runs).data
    assert (line.name, list(line.y), band.x) == ("&lt;b&gt;", [math.inf, 4, 2], (2, 3, 3, 2))
    assert [benchmarks.trials_to_reach(runs, regret) for regret in (4, 2, 1)] == [2, 3, None]


def test_regret_against_time():
    timed = kr.benchmarks.Run("p", "m", 0, 3, 1, [[1, 5.0], [3, 2.0]], [1.0, 2.0, 10.0])
    line = kr.benchmarks.plot([timed], against="seconds").data[1]
    assert np.interp([1.5, 9.0, 10.0], line.x, line.y).tolist() == [5.0, 5.0, 2.0]
    assert np.isinf(line.y[line.x < 1]).all()
    with pytest.raises(ValueError, match="timed=True"):
        kr.benchmarks.plot([kr.benchmarks.Run("p", "m", 0, 3)], against="seconds")
