"""A smooth function with its gradient, for the tests of the model."""

import numpy as np

from keras_revopt.surrogates import Backend, GaussianProcess, Observations

WAVES = np.array([5.0, 3.0, 2.0])


def wave(points):
    return np.sin(points * WAVES).sum(-1) + points[..., 0] * points[..., 1]


def wave_gradient(points):
    return np.cos(points * WAVES) * WAVES + points[:, [1, 0, 2]] * [1, 1, 0]


def cube(count, seed=0):
    return np.random.default_rng(seed).random((count, 3))


def fit(points, values=None, warp=True, backend=None, state=None, **fields):
    data = Observations(points, wave(points) if values is None else values, **fields)
    return GaussianProcess(warp=warp).fit(data, state, backend or Backend())


def error(model):
    """The root mean squared error of the predictions, on new points."""
    points = cube(200, seed=99)
    return np.sqrt(np.mean((model.predict(points)[0] - wave(points)) ** 2))
