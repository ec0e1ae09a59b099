import functools

import numpy as np
import pytest

import keras_revopt as kr
from keras_revopt.strategies import Sobol
from keras_revopt.surrogates import Backend, GaussianProcess, MultiTaskGaussianProcess, Observations
from tests.strategies.searches import advance, between, cube, lowest, search

CENTRE = np.array([0.8, 0.25, 0.7, 0.15])


def wavy(x):
    return np.sin(6 * x[:, 0]) + np.cos(5 * x[:, 1]) * x[:, 2]


def well(shift=0.0, factor=1.0, centre=CENTRE):
    return lambda p: factor * (1 - np.exp(-3 * ((list(p.values()) - centre - shift) ** 2).sum()))


def fit(function, count, seed, surrogate=None):
    points = np.random.default_rng(seed).random((count, 3))
    data = Observations(points, function(points))
    return (surrogate or GaussianProcess()).fit(data, None, Backend())


def test_it_borrows_from_the_related_task_and_not_from_the_other():
    tasks = [fit(wavy, 80, 1), fit(lambda x: wavy(1 - x[:, ::-1]), 80, 2)]

    def target(x):
        return 100 + 5 * wavy(x) + x[:, 0]

    together, alone = fit(target, 12, 3, MultiTaskGaussianProcess(tasks)), fit(target, 12, 3)
    related, unrelated = together.state["weights"]
    assert related > 0.6 and unrelated < 0.1
    new = np.random.default_rng(4).random((200, 3))
    (mean, deviation), (plain, _) = together.predict(new), alone.predict(new)
    assert np.std(mean - target(new)) < np.std(plain - target(new)) / 3
    assert np.mean(abs(mean - target(new)) < 3 * deviation) > 0.85


def test_an_opposite_task_does_no_harm():
    together = fit(wavy, 15, 3, MultiTaskGaussianProcess([fit(lambda x: -wavy(x), 60, 1)]))
    new = np.random.default_rng(4).random((200, 3))
    errors = [np.std(f.predict(new)[0] - wavy(new)) for f in (together, fit(wavy, 15, 3))]
    assert errors[0] < 1.1 * errors[1]


@functools.cache
def earlier(name):
    function = well(0.07, 3.0) if name == "related" else well(centre=1 - CENTRE)
    return search(function, 25, cube(4), seed=9)


@functools.cache
def losses(trials, *others):
    """The median over three seeds of the lowest loss so far, by the number of trials."""
    related = [earlier(name) for name in others]
    runs = [search(well(), trials, cube(4), seed=seed, related=related) for seed in range(3)]
    lowests = np.minimum.accumulate([run.history().values("loss") for run in runs], 1)
    return dict(enumerate(np.median(lowests, 0), 1))


@pytest.mark.xfail(reason="The first 7 results go to find the move, the scale and the offset.")
def test_a_related_study_halves_the_trials_of_even_a_short_search():
    assert losses(8, "related")[8] < losses(16)[16]
    assert losses(10, "unrelated", "related")[10] < losses(16)[16]


def test_a_related_study_saves_a_third_of_a_short_search():
    assert losses(8, "related")[8] < losses(16)[12]
    assert losses(10, "unrelated", "related")[10] < losses(16)[14]


def test_an_unrelated_study_costs_little():
    assert losses(21, "unrelated")[21] < losses(16)[16]


def test_the_related_best_is_tried_early_and_a_resumed_search_repeats(tmp_path):
    related = search(well(0.05), 12, cube(4), strategy=Sobol())
    unbroken = search(well(), 8, cube(4), related=[related])
    assert unbroken.trials[1].parameters == pytest.approx(related.best().parameters)
    search(well(), 6, cube(4), related=[related], directory=tmp_path)
    assert advance(kr.Study.load(tmp_path), well(), 2).trials == unbroken.trials


def test_related_studies_may_be_empty_wider_or_lack_a_constraint():
    wider = [between(f"x{i}", -1.0, 2.0) for i in range(4)]
    related = [search(well(), 10, wider, strategy=Sobol()), search(well(), 0, cube(4))]

    def told(p):
        return {"loss": well()(p), "size": p["x0"]}

    study = search(told, 16, cube(4), 2, related=related, constraints=["size <= 0.9"])
    assert lowest(study) < 0.2


def test_spaces_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="the same parameters"):
        kr.Study(cube(3), {"loss": "min"}, related=[kr.Study(cube(4), {"loss": "min"})])
