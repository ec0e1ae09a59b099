import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import norm

from keras_revopt import acquisition as acq
from keras_revopt.acquisition.climb import climb
from keras_revopt.acquisition.smooth import log_relu, log_step
from tests.surrogates.data import cube, fit, wave

POINTS, NOTHING = cube(10), np.empty((0, 3))
MANY = 4096


@pytest.fixture(scope="module")
def exact():
    return fit(POINTS, errors=np.zeros(10))


@pytest.fixture(scope="module")
def noisy():
    return fit(POINTS, errors=np.full(10, 0.4))


def scorer(acquisition, model, pending=NOTHING, q=1, constraints=(), **extra):
    beliefs = acq.Beliefs([model], constraints, POINTS, wave(POINTS)[:, None])
    return acq.Scorer(acquisition, beliefs, pending, np.random.default_rng(0), q, **extra)


def promising(model, count):
    points = cube(300, seed=1)
    mean, variance = model.marginals(points)
    return points[np.argsort(mean - 2 * np.sqrt(variance))[: 4 * count : 4]]


def draw(model, points, seed=0):
    _, mean, covariance = model.joint(points)
    return np.random.default_rng(seed).multivariate_normal(mean, covariance, 200_000)


@pytest.mark.parametrize(
    "kind", [acq.ExpectedImprovement, acq.NoisyExpectedImprovement, acq.LogNoisyExpectedImprovement]
)
def test_one_point_equals_analytic_expected_improvement(exact, kind):
    points = promising(exact, 6)
    mean, variance = exact.marginals(points)
    z = (exact.to_warped(wave(POINTS).min()) - mean) / np.sqrt(variance)
    expected = np.sqrt(variance) * (z * norm.cdf(z) + norm.pdf(z))
    for draws, tolerance in ((128, 0.03), (MANY, 0.002)):
        found = scorer(kind(draws=draws), exact)(points[:, None])
        np.testing.assert_allclose(np.exp(found) if kind.log else found, expected, rtol=tolerance)


def test_confidence_bound_and_probability_equal_their_closed_forms(exact):
    points = promising(exact, 6)
    mean, variance = exact.marginals(points)
    found = scorer(acq.UpperConfidenceBound(4.0, MANY), exact)(points[:, None])
    np.testing.assert_allclose(found, 2 * np.sqrt(variance) - mean, atol=2e-3)
    z = (exact.to_warped(wave(POINTS).min()) - mean) / np.sqrt(variance)
    found = scorer(acq.ProbabilityOfImprovement(0.0, MANY), exact)(points[:, None])
    np.testing.assert_allclose(found, norm.cdf(z), atol=2e-3)


def test_a_noisy_batch_with_pending_trials_equals_brute_force(noisy):
    points = promising(noisy, 5)
    samples = draw(noisy, np.r_[points, POINTS])
    expected = np.maximum(samples[:, 3:].min(1) - samples[:, :3].min(1), 0).mean()
    found = scorer(acq.LogNoisyExpectedImprovement(MANY), noisy, points[3:], q=3)(points[None, :3])
    assert np.exp(found) == pytest.approx(expected, rel=0.02)


def test_pending_trials_count_as_part_of_the_batch(noisy):
    points, bound = promising(noisy, 3), acq.UpperConfidenceBound(draws=MANY)
    whole = scorer(bound, noisy, q=3)(points[None])
    assert scorer(bound, noisy, points[1:])(points[None, :1]) == pytest.approx(whole, rel=0.005)


@pytest.mark.parametrize("kind", [acq.LogNoisyExpectedImprovement, acq.NoisyExpectedImprovement])
def test_constrained_improvement_equals_brute_force(noisy, kind):
    limit = fit(POINTS, POINTS[:, 0], errors=np.full(10, 0.15))
    point = promising(noisy, 1)
    bound = float(limit.predict(point)[0][0])
    every = np.r_[point, POINTS]
    values = np.where(draw(limit, every, 1) <= limit.to_warped(bound), draw(noisy, every), np.inf)
    expected = np.maximum(np.minimum(values[:, 1:].min(1), 3.0) - values[:, 0], 0).mean()
    found = scorer(kind(MANY), noisy, constraints=[acq.Limit(limit, bound)])(point[None])
    assert (np.exp(found) if kind.log else found) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("q", [1, 3])
def test_gradients_equal_finite_differences(noisy, q):
    score = scorer(acq.LogNoisyExpectedImprovement(), noisy, cube(2, seed=5), q)
    batches = promising(noisy, 2 * q).reshape(2, q, 3)
    step = 1e-7 * np.random.default_rng(0).normal(size=batches.shape)
    slope = (score.with_gradients(batches)[1] * step).sum((1, 2))
    np.testing.assert_allclose(
        slope, (score(batches + step) - score(batches - step)) / 2, rtol=1e-4
    )


def test_the_log_form_has_a_gradient_where_the_plain_one_has_none(exact):
    hopeless = POINTS[wave(POINTS).argmax()][None, None] + 0.01
    assert not scorer(acq.ExpectedImprovement(), exact).with_gradients(hopeless)[1].any()
    gradient = scorer(acq.LogNoisyExpectedImprovement(), exact).with_gradients(hopeless)[1]
    assert np.linalg.norm(gradient) > 0.1


def test_thompson_draws_have_the_posteriors_spread(exact):
    point = promising(exact, 1)
    beliefs = acq.Beliefs([exact], [], POINTS, wave(POINTS)[:, None])
    rng, support = np.random.default_rng(0), cube(64, seed=3)
    thompson = acq.ThompsonSampling()
    drawn = [
        -acq.Scorer(thompson, beliefs, NOTHING, rng, 1, support)(point[None]) for _ in range(200)
    ]
    mean, variance = exact.marginals(point)
    assert np.mean(drawn) == pytest.approx(mean[0], abs=0.25 * np.sqrt(variance[0]))
    assert np.var(drawn) == pytest.approx(variance[0], rel=0.3)


def test_a_function_that_averages_its_draws_is_refused(exact):
    with pytest.raises(ValueError, match="one utility per sample"):
        scorer(acq.MonteCarlo(lambda samples, incumbent: tf.reduce_mean(samples, -1)), exact)


def test_smooth_functions_equal_their_formulas():
    x = np.linspace(-30, 30, 13)
    np.testing.assert_allclose(np.exp(log_relu(x, 2.0)), (x + np.hypot(x, 2)) / 2)
    np.testing.assert_allclose(np.exp(log_step(x)), (1 + x / np.hypot(x, 1)) / 2)


def test_each_start_climbs_its_own_peak_within_its_box():
    peaks = np.array([[0.3, 0.6, 0.5], [0.5, 0.5, 1.4], [0.7, 0.2, 0.4]])
    sharpness = np.array([[1e4, 1e3, 3e3], [30, 100, 10], [100, 10, 30]])
    low, high = np.zeros((3, 3)), np.ones((3, 3))
    low[2, 0] = high[2, 0] = 0.4
    expected = np.clip(peaks, low, high)
    level = (sharpness * (expected - peaks) ** 2).sum(1)

    def hills(x):
        return level - (sharpness * (x - peaks) ** 2).sum(1), -2 * sharpness * (x - peaks)

    found, _ = climb(hills, np.full((3, 3), 0.4), low, high, np.ones(3))
    np.testing.assert_allclose(found, expected, atol=0.02)
