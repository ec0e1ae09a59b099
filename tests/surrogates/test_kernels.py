import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from keras_revopt.surrogates import DerivativeMatern, Matern, Observations, bowl
from keras_revopt.surrogates.additive import Waves
from tests.surrogates.data import cube

LENGTHS = np.array([0.3, 0.8, 2.0])


def reference(lengths=LENGTHS):
    base = tfp.math.psd_kernels.MaternFiveHalves(np.sqrt(1.7))
    return tfp.math.psd_kernels.FeatureScaled(base, lengths)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-6)])
def test_matern_equals_tfps(dtype, tolerance):
    x, y = cube(5), cube(5, seed=1)
    kernel = Matern(1.7, LENGTHS.astype(dtype))
    np.testing.assert_allclose(kernel.matrix(x, y), reference().matrix(x, y), atol=tolerance)
    np.testing.assert_allclose(kernel.apply(x, y), reference().apply(x, y), atol=tolerance)


def test_materns_written_gradient_equals_tfps_automatic_one():
    inputs = [tf.constant(a) for a in (cube(5), cube(4, seed=1), LENGTHS)]
    x, y, lengths = inputs
    weights = np.random.default_rng(0).normal(size=(5, 4))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        ours, theirs = (
            k.matrix(x, y) * weights for k in (Matern(1.7, lengths), reference(lengths))
        )
    for pair in zip(tape.gradient(ours, inputs), tape.gradient(theirs, inputs), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-10)


def test_derivative_blocks_equal_automatic_differentiation():
    rng = np.random.default_rng(0)
    x, y = tf.constant(cube(6)), tf.constant(cube(6, seed=1))
    (u, v), (a, b) = rng.normal(size=(2, 6, 3)), rng.normal(size=(2, 6))
    with tf.GradientTape() as outer:
        outer.watch(y)
        with tf.GradientTape() as inner:
            inner.watch(x)
            plain = reference().apply(x, y)
        left = a * plain + tf.reduce_sum(inner.gradient(plain, x) * u, 1)
    expected = b * left + tf.reduce_sum(outer.gradient(left, y) * v, 1)
    found = DerivativeMatern(1.7, LENGTHS).matrix(np.c_[x, u, a], np.c_[y, v, b])
    np.testing.assert_allclose(np.diag(found), expected, atol=1e-10)


def test_a_gradients_covariance_with_itself_has_the_closed_form():
    rows = np.c_[np.tile(cube(1), (3, 1)), np.eye(3), np.zeros(3)]
    found = DerivativeMatern(1.7, LENGTHS).matrix(rows, rows)
    np.testing.assert_allclose(found, np.diag(1.7 * 5 / 3 / LENGTHS**2), atol=1e-5)


def test_the_trends_derivative_rows_equal_finite_differences():
    points, directions, weights = cube(5), cube(5, seed=1), LENGTHS[:, None]
    waves = Waves.of(Observations(3 * points, points[:, 0]))
    ends = points + 1e-6 * directions, points - 1e-6 * directions
    for shape, slopes in [
        (waves.rows, waves.rows(points, directions)),
        (lambda x: bowl.heights(x, weights), bowl.slopes(points, directions, weights)),
    ]:
        np.testing.assert_allclose(slopes, (shape(ends[0]) - shape(ends[1])) / 2e-6, atol=1e-8)


def test_values_against_rows_is_the_matrix():
    rows, points = np.random.default_rng(0).random((7, 7)), cube(4)
    kernel = DerivativeMatern(1.7, LENGTHS)
    lifted = np.c_[points, np.zeros((4, 3)), np.ones(4)]
    np.testing.assert_allclose(kernel.values_against(points, rows), kernel.matrix(lifted, rows))
