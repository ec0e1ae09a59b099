"""Hypervolumes and their expected improvement, against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from keras_revopt import acquisition as acq
from keras_revopt.acquisition.boxes import undominated_boxes
from keras_revopt.acquisition.hypervolume import reference_point
from keras_revopt.records.pareto import hypervolume
from keras_revopt.strategies import Bayesian, Sobol
from keras_revopt.surrogates import Backend, GaussianProcess, Observations
from tests.strategies.searches import SQUARE, column, cube, search

Hypervolume = acq.LogNoisyExpectedHypervolumeImprovement
POINTS = np.random.default_rng(0).random((9, 2))
CORNERS = np.array([[0.0, 0.0], [1.0, 0.2], [0.4, 1.0]])


def inclusion_exclusion(points, reference):
    """The dominated volume `[...]` of `[n, ..., m]` points, from all their subsets."""
    return sum(
        (-1) ** (size + 1) * np.maximum(reference - np.max(subset, 0), 0).prod(-1)
        for size in range(1, len(points) + 1)
        for subset in itertools.combinations(points, size)
    )


@given(st.data(), st.integers(1, 4))
def test_boxes_fill_exactly_the_cells_that_nothing_dominates(data, objectives):
    # Whole numbers make ties, and points beyond the reference, common.
    shape = (data.draw(st.integers(1, 9)), 2, objectives)
    points = data.draw(arrays(float, shape, elements=st.integers(1, 6), fill=st.nothing()))
    reference = np.full(objectives, 5.0)
    lower, upper, fronts = undominated_boxes(points, reference, 0.0)
    cells = np.array(list(itertools.product(np.arange(5) + 0.5, repeat=objectives)))[:, None]
    for front in range(2):
        dominated = (points[:, front] < cells).all(2).any(1)
        inside = ((lower[fronts == front] < cells) & (cells < upper[fronts == front])).all(2)
        np.testing.assert_array_equal(inside.sum(1), ~dominated)
        assert hypervolume(points[:, front], reference) == dominated.sum()


def fits(count, backend):
    values = np.linalg.norm(POINTS[:, None] - CORNERS, axis=2).T[:count]
    errors = np.full(len(POINTS), 0.05)
    return [GaussianProcess().fit(Observations(POINTS, v, errors), None, backend) for v in values]


@pytest.mark.parametrize(("objectives", "limited"), [(2, False), (2, True), (3, False)])
def test_expected_improvement_equals_brute_force(objectives, limited):
    *models, third = fits(3, Backend())
    models += [third] * (objectives - 2)
    baseline, pending = POINTS[:4], np.array([[0.5, 0.15]])
    candidates = np.array([[0.25, 0.1], [0.7, 0.25], [0.45, 0.35]])
    reference, rng = np.full(objectives, 1.0), np.random.default_rng(1)

    def draw(fit):
        _, mean, covariance = fit.joint(np.r_[candidates, pending, baseline])
        return fit.from_warped(rng.multivariate_normal(mean, covariance, 20_000).T)

    samples = np.stack([draw(fit) for fit in models], -1)
    if limited:
        samples[draw(third) > 0.85] = 9.0
    before = inclusion_exclusion(samples[3:], reference)
    gains = [inclusion_exclusion([new, *samples[3:]], reference) - before for new in samples[:3]]
    expected = np.mean(gains, 1) / np.prod([2 * fit.scale.half_span for fit in models])

    limits = [acq.Limit(third, 0.85)] * limited
    beliefs = acq.Beliefs(models, limits, baseline, np.ones((1, objectives)), reference)
    scorer = acq.Scorer(Hypervolume(512), beliefs, pending, rng)
    assert expected.max() > 0.01
    np.testing.assert_allclose(np.exp(scorer(candidates[:, None])), expected, rtol=0.05, atol=3e-4)


def make_scorer(backend, reference):
    beliefs = acq.Beliefs(fits(2, backend), [], POINTS, np.ones((1, 2)), np.array(reference))
    return acq.Scorer(Hypervolume(), beliefs, POINTS[:0], np.random.default_rng(0))


@pytest.mark.parametrize("reference", [[1.0, 1.0], [-0.1, -0.1]])
def test_the_gradient_is_right_even_where_no_draw_gains(reference):
    scorer, points = make_scorer(Backend(), reference), POINTS[:4, None] * 0.9 + 0.03
    values, gradients = scorer.with_gradients(points)
    assert np.isfinite(values).all() and (gradients != 0).all()
    for axis, step in enumerate(1e-6 * np.eye(2)):
        slope = (scorer(points + step) - scorer(points - step)) / 2e-6
        np.testing.assert_allclose(gradients[:, 0, axis], slope, rtol=0.01, atol=0.01)


def test_compiled_float32_agrees():
    points = np.array([[[0.25, 0.1]], [[0.7, 0.25]]])
    plain, compiled = (make_scorer(b, [1.0, 1.0]) for b in (Backend(), Backend(True, "float32")))
    np.testing.assert_allclose(compiled(points), plain(points), atol=0.1)


def test_an_inferred_reference_lies_beyond_the_front_and_a_given_one_stays():
    observed = np.array([[0.0, 0.4], [0.2, 0.0], [1.0, 1.0]])
    baseline = acq.Baseline(None, None, None, observed, np.full(2, 1.1), np.array([0.7, np.nan]))
    first, second = reference_point(baseline)
    assert first == 0.7 and 0.4 < second < 0.6


def trade_off(p):
    return {"a": p["x"] + (p["y"] - 0.3) ** 2, "b": (1 - p["x"]) ** 2 + (p["y"] - 0.3) ** 2}


def test_a_batch_spreads_along_the_front_within_the_reference():
    reference = {"a": 0.5, "b": 1.0}
    study = search(trade_off, 12, objectives={"a": "min", "b": "min"}, reference_point=reference)
    places = np.sort([trial.parameters["x"] for trial in study.ask(4)])
    assert places.max() < 0.52 and np.diff(places).min() > 0.02


def test_the_front_is_feasible_when_nothing_is_at_first():
    def told(p):
        return trade_off(p) | {"miss": abs(p["y"] - 0.9)}

    study = search(told, 18, SQUARE, 2, {"a": "min", "b": "min"}, constraints=["miss <= 0.02"])
    assert (abs(column(study, "y")[:4] - 0.9) > 0.02).all()
    assert len(study.pareto_front()) >= 4
    assert all(trial.metrics["miss"] <= 0.02 for trial in study.pareto_front())


@pytest.mark.parametrize("count", [3, 5])
def test_more_objectives_beat_sobol(count):
    angles = 2 * np.pi * np.arange(count) / count
    centres = np.c_[
        0.5 + 0.2 * np.cos(angles), 0.5 + 0.2 * np.sin(angles), np.full((count, 2), 0.2)
    ]

    def told(p):
        return {f"f{i}": ((list(p.values()) - c) ** 2).sum() for i, c in enumerate(centres)}

    def volume(strategy):
        objectives = {f"f{i}": "min" for i in range(count)}
        study = search(told, 20, cube(4), 2, objectives, strategy=strategy)
        return hypervolume(-study.history().scores, np.full(count, 0.25))

    assert volume(None) > 2 * volume(Sobol())
    if count == 5:
        with pytest.raises(ValueError, match="at most 4 objectives"):
            volume(Bayesian(Hypervolume()))
