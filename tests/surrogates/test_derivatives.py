import numpy as np
import pytest

from keras_revopt.surrogates import Backend, GaussianProcess, Observations
from tests.surrogates.data import cube, error, fit, wave, wave_gradient

POINTS = cube(14)


def test_full_and_partial_gradients_improve_predictions():
    full = wave_gradient(POINTS)
    partial = np.where(np.random.default_rng(0).random(full.shape) < 0.5, full, np.nan)
    partial[:2] = np.nan
    errors = [error(fit(POINTS, gradients=g)) for g in (full, partial, None)]
    assert errors[0] < errors[1] < errors[2]
    assert errors[0] < errors[2] / 4


def test_the_posterior_has_the_told_slopes_through_the_warp():
    values = np.exp(wave(POINTS))
    gradients = wave_gradient(POINTS) * values[:, None]
    model = fit(POINTS, values, gradients=gradients)
    ends = [model.from_warped(model.marginals(POINTS[0] + h * np.eye(3))[0]) for h in (1e-4, -1e-4)]
    np.testing.assert_allclose((ends[0] - ends[1]) / 2e-4, gradients[0], rtol=0.05, atol=0.05)


@pytest.mark.parametrize("size", [0.0, 1e-8, 3.0, 100.0, 1e300, np.inf, np.nan, "reversed"])
def test_useless_gradients_do_no_harm(size):
    points = cube(25)
    noise = np.random.default_rng(1).normal(size=points.shape)
    gradients = -wave_gradient(points) if size == "reversed" else size * noise
    assert error(fit(points, gradients=gradients)) < 1.25 * error(fit(points))


def test_a_few_chaotic_trials_leave_the_other_gradients_useful():
    gradients = wave_gradient(POINTS)
    gradients[:3] = np.random.default_rng(1).normal(0, 200, (3, 3))
    assert error(fit(POINTS, gradients=gradients)) < error(fit(POINTS)) / 2


def test_derivative_rows_are_bounded():
    points = cube(30)
    data = Observations(points, wave(points), gradients=wave_gradient(points))
    model = GaussianProcess(derivatives=40).fit(data, None, Backend())
    assert len(model.posterior.whitener) == 70
    assert error(model) < error(fit(points))


def test_held_out_drops_the_trials_own_gradient():
    model = fit(POINTS, gradients=wave_gradient(POINTS))
    rows, posterior = model.posterior.index_points, model.posterior
    factor = np.linalg.inv(posterior.whitener)
    covariance, residuals = factor @ factor.T, (factor @ posterior.whitened)[:, 0]
    row, others = len(rows) - len(POINTS), (rows[:, :3] != POINTS[0]).any(1)
    gain = np.linalg.solve(covariance[np.ix_(others, others)], covariance[others, row])
    mean = model.to_warped(wave(POINTS[0])) - residuals[row] + gain @ residuals[others]
    variance = covariance[row, row] - gain @ covariance[others, row]
    np.testing.assert_allclose(np.array(model.held_out())[:, 0], [mean, variance], rtol=1e-5)
