import json

import numpy as np
import pytest
import tensorflow_probability as tfp
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from keras_revopt.surrogates import (
    Backend,
    GaussianProcess,
    Matern,
    Observations,
    Scale,
    Warp,
    backend,
)
from keras_revopt.surrogates.gaussian_process import MOST_RESULTS, _Model
from keras_revopt.surrogates.likelihood import evidence
from keras_revopt.surrogates.priors import Prior
from keras_revopt.surrogates.rows import derivative_rows, usable_gradients, value_rows
from tests.surrogates.data import cube, error, fit, wave, wave_gradient

PARAMETERS = np.r_[np.log([0.4, 0.7, 1.5, 1.3, 0.4, 0.02, 0.3, 2.0, 0.05, 0.02, 0.01, 0.6]), 0.2]


def bowl(points):
    return np.mean((2 * points - 1) ** 2, -1) - 1 / 3


def waves(x, y):
    halves = np.array([0.5, 1, 2, 3])
    each = np.cos(np.pi * halves * (x[:, None] - y)[..., None])
    return np.average(each.mean(2), -1, halves**-2)


def numpy_posterior(model, points, targets, queries):
    def kernel(x, y):
        r = np.sqrt(5) * np.linalg.norm((x[:, None] - y) / model.length_scales, axis=-1)
        matern = model.posterior.matern_variance
        added = (model.posterior.prior_variance - matern) * waves(x, y)
        return matern * (1 + r + r**2 / 3) * np.exp(-r) + added

    noise = model.noise + 1e-10 * model.posterior.prior_variance
    gain = np.linalg.solve(
        kernel(points, points) + noise * np.eye(len(points)), kernel(points, queries)
    )
    depth = model.posterior.bowl.sum() / 4
    prior = [model.posterior.prior_mean + depth * bowl(x) for x in (queries, points)]
    mean = prior[0] + gain.T @ (targets - prior[1])
    return mean, kernel(queries, queries) - kernel(queries, points) @ gain


def test_posterior_equals_a_numpy_gaussian_process():
    points, queries = cube(25), cube(9, seed=1)
    model = fit(points)
    mean, covariance = numpy_posterior(model, points, model.to_warped(wave(points)), queries)
    np.testing.assert_allclose(model.joint(queries)[1], mean, atol=1e-8)
    np.testing.assert_allclose(model.joint(queries)[2], covariance, atol=1e-8)
    np.testing.assert_allclose(model.marginals(queries), [mean, np.diag(covariance)], atol=1e-8)


def test_one_result_is_certain_only_where_it_was_measured():
    model = GaussianProcess().fit(Observations(cube(1), np.array([5.0])), None, Backend())
    mean, deviation = model.predict(np.r_[cube(1), (cube(1) + 0.5) % 1])
    assert mean[0] == pytest.approx(5, abs=0.05)
    assert deviation[0] < 0.2 < 2 < deviation[1] < 20


def test_held_out_equals_conditioning_on_the_others():
    points = cube(15)
    model = fit(points)
    targets = model.to_warped(wave(points))
    mean, covariance = numpy_posterior(model, points[1:], targets[1:], points[:1])
    found = np.array(model.held_out())[:, 0]
    np.testing.assert_allclose(found, [mean[0], covariance[0, 0] + model.noise], atol=1e-7)


def test_likelihood_equals_tfps():
    data = Observations(cube(12), wave(cube(12)))
    rows = value_rows(data, Scale.of(data.values), Backend())
    found = Backend().bind(evidence, rows._replace(gram=0 * rows.gram))(PARAMETERS)
    warp = Warp.of(rows.unit, 0.3, 2.0)
    process = tfp.distributions.GaussianProcess(
        Matern(1.3, np.exp(PARAMETERS[:3])),
        data.points,
        mean_fn=lambda x: 0.2 + 0.6 * bowl(np.asarray(x)),
        observation_noise_variance=np.float64(0.02 - 1e-6),  # TFP adds this much jitter
    )
    slopes = (warp.apply(rows.unit + 1e-6) - warp.apply(rows.unit - 1e-6)) / 2e-6
    expected = process.log_prob(warp.apply(rows.unit)) + np.log(slopes).sum()
    assert -found.surprise.sum() - 6 * np.log(2 * np.pi) == pytest.approx(float(expected), abs=1e-6)


@pytest.mark.parametrize("derivatives", [False, True])
def test_likelihood_gradient_equals_finite_differences(derivatives):
    points = cube(8)
    errors = np.where(np.arange(8) < 3, 0.1, np.nan)
    data = Observations(points, wave(points), errors, wave_gradient(points))
    scale = Scale.of(data.values)
    rows = value_rows(data, scale, Backend())
    if derivatives:
        rows = derivative_rows(data, scale, Backend(), usable_gradients(data, scale), 16)
    program = Backend().bind(evidence, rows)
    expected = approx_fprime(PARAMETERS, lambda p: program(p).surprise.sum(), 1e-7)
    np.testing.assert_allclose(program(PARAMETERS).gradient, expected, atol=1e-4)


def test_prior_gradient_equals_finite_differences():
    data = Observations(cube(8), wave(cube(8)))
    prior = Prior(data, Scale.of(data.values), warp=True)
    expected = approx_fprime(PARAMETERS, lambda p: prior.penalty(p)[0])
    np.testing.assert_allclose(prior.penalty(PARAMETERS)[1], expected, atol=1e-5)


def test_the_bowl_is_as_deep_as_the_results_say():
    points = cube(30)
    valley, hill = (fit(points, sign * bowl(points), warp=False) for sign in (1, -1))
    assert valley.posterior.bowl.sum() > 4 * hill.posterior.bowl.sum()
    corner = np.ones((1, 3))
    assert valley.predict(corner)[0] == pytest.approx(2 / 3, abs=0.02)
    assert hill.predict(corner)[0] < -0.3


def test_the_trend_predicts_an_additive_function_from_few_results():
    points, queries = np.random.default_rng(0).random((2, 60, 8))
    data = Observations(points, np.sin(5 * points).sum(1))
    misses = [
        GaussianProcess(trend=trend).fit(data, None, Backend()).predict(queries)[0]
        - np.sin(5 * queries).sum(1)
        for trend in (True, False)
    ]
    assert misses[0].std() < misses[1].std() / 2


def test_choices_and_the_fidelity_have_no_bowl():
    points = np.c_[np.eye(2)[np.arange(9) % 2], cube(9)]
    model = fit(points, wave(points[:, 2:]), groups=np.array([0, 0, 1, 2, 3]), fidelity=4)
    assert np.flatnonzero(model.posterior.bowl).tolist() == [2, 3]


def test_noise_is_inferred():
    points = cube(150)
    noise = np.random.default_rng(1).normal(0, 0.2, 150)
    model = fit(points, wave(points) + noise, warp=False)
    deviation = model.unwarp_moments(np.zeros(1), np.array([model.noise]))[1]
    assert deviation == pytest.approx(noise.std(), rel=0.2)


def test_a_result_with_a_large_standard_error_counts_for_little():
    points = cube(40)
    values, errors = wave(points), np.zeros(40)
    values[0] += 1.0
    assert fit(points, values, errors=errors).predict(points[:1])[0] == pytest.approx(
        values[0], abs=0.01
    )
    errors[0] = 1.0
    mean = fit(points, values, errors=errors).predict(points[:1])[0]
    assert mean == pytest.approx(values[0] - 1, abs=0.15)


@pytest.mark.parametrize("outlier", [1e4, 1e30, 1.7e308])
def test_an_outlier_leaves_the_other_results_distinct(outlier):
    points = cube(40)
    values = np.r_[outlier, wave(points[1:])]
    assert np.corrcoef(fit(points, values).marginals(points[1:])[0], values[1:])[0, 1] > 0.8


@pytest.mark.parametrize(
    "values",
    [
        [3.0] * 6,
        [0.0] * 6,
        [1, 2, 1, 2, 1, 2],
        [-1.7e308, 1.7e308, 0, 1, 2, 3],
        np.arange(6) * 1e-300,
    ],
)
@pytest.mark.parametrize("errors", [None, np.zeros(6)])
def test_degenerate_results_at_repeated_points_fit(values, errors):
    model = fit(np.repeat(cube(3), 2, 0), np.array(values, float), errors=errors)
    assert np.isfinite(model.marginals(cube(5))).all()
    json.dumps(model.state, allow_nan=False)
    if np.ptp(np.sign(values) * np.abs(values) ** 0.5) == 0:
        np.testing.assert_allclose(model.predict(cube(5))[0], values[0], atol=1e-4)


def test_the_warp_predicts_a_heavy_tailed_loss_better():
    points, queries = cube(40), cube(100, seed=1)
    truth = np.exp(3 * wave(queries))
    misses = [
        np.median(np.abs(fit(points, np.exp(3 * wave(points)), warp).predict(queries)[0] - truth))
        for warp in (True, False)
    ]
    assert misses[0] < misses[1] / 2


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=12))
def test_scale_keeps_order_inside_the_unit_interval(values):
    unit = Scale.of(np.array(values)).to_unit(np.sort(values))
    assert unit[0] == 0
    assert unit[-1] <= 1 + 1e-12
    assert (np.diff(unit) >= 0).all()


def test_a_singular_covariance_falls_back():
    data = Observations(np.repeat(cube(10), 3, 0), np.repeat(wave(cube(10)), 3), np.zeros(30))
    scale = Scale.of(data.values)
    rows = value_rows(data, scale, Backend())._replace(jitter=np.float64(1e-17))
    assert np.isnan(Backend().bind(evidence, rows)(PARAMETERS).surprise).any()
    model = _Model(Prior(data, scale), Backend(), rows).condition(PARAMETERS, data, scale, {})
    assert np.isfinite(model.predict(cube(3))).all()


def test_new_sizes_trace_nothing():
    fit(cube(5)).predict(cube(2))
    traced = backend._trace.cache_info().misses
    points = np.random.default_rng(0).random((17, 7))
    fit(points, points.sum(1)).predict(points[:1])
    assert backend._trace.cache_info().misses == traced


def test_hyperparameters_come_from_a_sample_but_all_results_count():
    points = cube(600)
    model = fit(points)
    assert len(model.held_out()[0]) == 600
    assert error(model) < 0.01


def test_too_many_results_are_refused():
    with pytest.raises(ValueError, match="sparse"):
        fit(cube(MOST_RESULTS + 1))
