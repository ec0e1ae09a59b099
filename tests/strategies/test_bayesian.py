import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.distance import pdist
from threadpoolctl import threadpool_info

import keras_revopt as kr
from keras_revopt import acquisition as acq
from keras_revopt.acquisition.maximize import best_point
from keras_revopt.strategies import Bayesian
from keras_revopt.strategies.domain import SpaceDomain
from keras_revopt.strategies.models import Models
from keras_revopt.surrogates import Backend, backend
from tests.strategies.searches import SQUARE, advance, between, bowl, column, lowest, one_of, search


def wavy(p):
    return np.sin(9 * p["x"]) * np.cos(7 * p["y"]) + bowl(p)


def beliefs_of(study):
    return Models(study.history(), None, Backend(), {}).beliefs()


def squared_improvement(samples, incumbent):
    return tf.nn.relu(incumbent.best - samples) ** 2


@pytest.mark.parametrize(
    "acquisition",
    [
        None,
        acq.ExpectedImprovement(),
        acq.NoisyExpectedImprovement(),
        acq.UpperConfidenceBound(),
        acq.ProbabilityOfImprovement(),
        acq.ThompsonSampling(),
        squared_improvement,
    ],
)
def test_every_acquisition_finds_the_minimum_in_batches(acquisition):
    # Twenty Sobol points come this close about one time in twenty.
    assert lowest(search(bowl, 20, batch=2, strategy=Bayesian(acquisition))) < 1e-3


def test_the_maximizer_beats_a_fine_grid():
    study, rng = search(wavy, 10), np.random.default_rng(0)
    beliefs = beliefs_of(study)
    scorer = acq.Scorer(acq.LogNoisyExpectedImprovement(), beliefs, np.empty((0, 2)), rng)
    domain, scales = SpaceDomain(study.space, np.empty((0, 2)), rng), np.full(2, 0.3)
    found = best_point(scorer, domain, domain.pools(beliefs.points[:3], scales), scales)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), -1).reshape(-1, 1, 2)
    assert scorer(found[None, None])[0] > scorer(grid).max() - 0.01


def test_pending_trials_spread_a_batch_out():
    together, singly = search(wavy, 8), search(wavy, 8)
    together.ask(4)
    for _ in range(4):
        singly.ask()
    for study in (together, singly):
        assert pdist(study.history().points[8:]).min() > 0.02


def test_a_batch_larger_than_the_pending_limit_is_distinct(monkeypatch):
    monkeypatch.setattr("keras_revopt.strategies.bayesian.MOST_PENDING", 4)
    request = search(wavy, 6).history()
    request.count = 12
    assert len(np.unique(Bayesian()(request), axis=0)) == 12


def test_a_joint_batch_scores_higher_than_the_greedy_one():
    study = search(wavy, 8)
    request = study.history()
    request.count = 3
    batches = np.array([Bayesian(batch=batch)(request) for batch in ("greedy", "joint")])
    rng, improvement = np.random.default_rng(0), acq.LogNoisyExpectedImprovement()
    greedy, joint = acq.Scorer(improvement, beliefs_of(study), np.empty((0, 2)), rng, 3)(batches)
    assert joint > greedy


def test_minimizing_equals_maximizing_the_negative():
    def told(sign):
        slopes = {"loss": {"x": sign * 0.3}}
        return lambda p: ({"loss": sign * bowl(p)}, slopes if p["x"] > 0.6 else None)

    low, high = search(told(1), 12), search(told(-1), 12, objectives={"loss": "max"})
    assert [t.parameters for t in low.trials] == [t.parameters for t in high.trials]
    points = [{"x": 0.1, "y": 0.2}]
    assert low.predict(points)["loss"][0] == -high.predict(points)["loss"][0]


def test_a_resumed_search_equals_an_unbroken_one(tmp_path):
    unbroken = search(wavy, 26)
    search(wavy, 0, directory=tmp_path)
    for _ in range(13):
        study = advance(kr.Study.load(tmp_path), wavy, 2)
        study.predict([{"x": 0.5, "y": 0.5}])
    assert [t.parameters for t in study.trials] == [t.parameters for t in unbroken.trials]


def test_a_search_traces_nothing_that_an_earlier_one_did():
    search(bowl, 7)
    traced = backend._trace.cache_info().misses
    search(lambda p: bowl(p) + (p["kind"] == "a"), 12, [*SQUARE, one_of("kind", list("abc"))], 3)
    assert backend._trace.cache_info().misses == traced


def test_blas_is_held_to_one_thread_only_while_a_suggestion_is_made():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    class Watching:
        def fit(self, *arguments):
            seen.update(threads())
            return kr.surrogates.GaussianProcess().fit(*arguments)

    seen, before = set(), threads()
    search(bowl, 4, strategy=Bayesian(surrogate=Watching()))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: search(bowl, 6, seed=seed), range(2)))
    assert (seen, threads()) == ({1}, before)


def test_a_float32_search_finds_the_minimum():
    assert lowest(search(bowl, 20, strategy=Bayesian(dtype="float32"))) < 1e-4


def test_an_optimum_in_a_corner_is_found_despite_the_bowl():
    assert lowest(search(lambda p: p["x"] - np.sqrt(p["y"]), 10)) == pytest.approx(-1, abs=1e-3)


def test_a_mixed_conditional_space():
    parameters = [
        one_of("kind", ["a", "b", "c"], dependents={"a": ["u"], "c": ["v", "count"]}),
        *map(between, "uvx"),
        between("count", 1, 200),
    ]

    def loss(p):
        if p["kind"] == "c":
            return (p["v"] - 0.7) ** 2 + (p["count"] / 200 - 0.3) ** 2 + (p["x"] - 0.2) ** 2
        return 0.3 + (p.get("u", 0) - 0.4) ** 2 + (p["x"] - 0.2) ** 2

    assert lowest(search(loss, 30, parameters)) < 1e-3


def test_a_large_discrete_space_is_searched_without_repeats():
    parameters = [between(name, 0, 9) for name in "abcde"]
    target = dict(zip("abcde", (1, 7, 3, 8, 2), strict=True))
    study = search(lambda p: sum((p[k] - v) ** 2 for k, v in target.items()), 40, parameters)
    assert lowest(study) == 0
    request = study.history()
    request.count = 4  # the strategy's own answer, before the study vets it
    points = np.r_[request.points, Bayesian()(request)]
    assert len(np.unique(points, axis=0)) == 44
    np.testing.assert_allclose(study.space.snap(points), points)


def test_the_strategy_itself_exhausts_a_finite_space():
    study = search(lambda p: p["a"] - p["b"], 6, [between("a", 0, 2), between("b", 0, 2)])
    request = study.history()
    request.count = 5
    points = np.r_[request.points, Bayesian()(request)]
    assert len(np.unique(points, axis=0)) == len(points) == 9


def test_an_optimum_on_a_linear_constraint_is_reached():
    parameters = [between("x", 0.01, 1.0, log_scale=True), between("y")]
    study = search(bowl, 22, parameters, constraints=["x + y <= 0.8"])
    assert lowest(study) == pytest.approx(0.06, abs=1e-3)  # at (0.6, 0.2)


def test_failures_steer_the_search_away():
    # The function falls towards the region that fails, so only the failures can turn it back.
    def loss(p):
        return np.nan if p["x"] > 0.65 else bowl(p)

    study = search(loss, 40)
    assert (column(study, "x")[15:] > 0.7).sum() <= 2
    assert sum(trial.status == "failed" for trial in study.trials) <= 14
    assert lowest(study) < 0.04  # 0.0225 at the edge


def test_one_success_among_failures_is_enough_to_steer_by():
    study = search(bowl, 0)
    study.attach({"x": 0.9, "y": 0.2}, {"loss": 1.0})
    advance(study, lambda p: 1.0 if p["x"] > 0.8 and p["y"] < 0.3 else np.nan, 24)
    # The region is 6% of the space, so Sobol points would hit it once or twice.
    assert sum(trial.status == "completed" for trial in study.trials[1:]) >= 5


def test_random_failures_do_not_hide_the_optimum():
    rng = np.random.default_rng(0)
    assert lowest(search(lambda p: np.nan if rng.random() < 0.4 else bowl(p), 36)) < 1e-3


def test_outliers_do_not_hide_the_optimum():
    assert lowest(search(lambda p: 1e200 if p["x"] + p["y"] < 0.7 else bowl(p), 30)) < 5e-3


def test_constant_results_keep_the_search_exploring():
    study = search(lambda p: 1.0, 16)
    assert pdist(study.history().points).min() > 0.03
    assert study.predict([{"x": 0.1, "y": 0.1}])["loss"][0] == pytest.approx(1.0, abs=1e-4)


def test_with_noise_the_best_predicted_beats_the_best_observed():
    regrets = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        study = search(
            lambda p, rng=rng: bowl(p) + rng.normal(0, 0.15),
            100,
            seed=seed,
            strategy=kr.strategies.Sobol(),
        )
        regrets.append([bowl(study.best_predicted().parameters), bowl(study.best().parameters)])
    predicted, observed = np.mean(regrets, 0)
    assert predicted < observed


def test_a_narrowed_space_keeps_its_data():
    study = search(bowl, 12)
    study.update(parameters=[between("x", 0.0, 0.05), between("y")])
    assert lowest(advance(study, bowl, 5)) == pytest.approx(0.75**2, abs=0.01)


def test_results_far_outside_a_narrowed_space_do_not_flatten_it():
    study = kr.Study([between(name, -1e4, 1e4) for name in "xy"], {"loss": "min"}, seed=0)
    advance(study, bowl, 10).update(parameters=SQUARE)
    assert advance(study, bowl, 15).best().metrics["loss"] < 1e-3
    assert len(kr.analysis.cross_validate(study).numbers) < 25


def test_a_failed_fit_falls_back_to_sobol(caplog):
    class Broken:
        def fit(self, data, state, backend):
            raise np.linalg.LinAlgError("Singular.")

    study = search(bowl, 7, strategy=Bayesian(surrogate=Broken()))
    sobol = search(bowl, 7, strategy=kr.strategies.Sobol())
    assert study.trials[6].parameters == sobol.trials[6].parameters
    assert "Singular" in caplog.text


def test_cross_validation_covers_the_results():
    rng = np.random.default_rng(0)
    noisy = lambda p: -bowl(p) + rng.normal(0, 0.05)  # noqa: E731
    study = search(noisy, 60, objectives={"loss": "max"}, strategy=kr.strategies.Sobol())
    request = study.history()
    numbers, quantiles = Bayesian().cross_validate(request, "loss")
    values = request.values("loss")[numbers]
    assert np.mean((quantiles[:, 0] < values) & (values < quantiles[:, 2])) > 0.88
    assert np.median(quantiles[:, 2] - quantiles[:, 0]) == pytest.approx(0.2, rel=0.35)
    low, middle, high = Bayesian().quantiles(request, np.array([[0.4, 0.6]]), "loss")[0]
    assert low < middle < high
    assert middle == pytest.approx(-0.34, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": "both"},
        {"dtype": "float16"},
        {"initial_trials": 0},
        {"acquisition": "ei"},
        {"acquisition": acq.ExpectedImprovement},
        {"acquisition": acq.ExpectedImprovement(draws=0)},
        {"acquisition": dataclasses.make_dataclass("Mutable", [], bases=(acq.Acquisition,))()},
        {"surrogate": "gp"},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Bayesian(**options)


def test_the_package_of_strategies_imports_no_tensorflow():
    code = (
        "import sys; from keras_revopt.strategies import Sobol; print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
