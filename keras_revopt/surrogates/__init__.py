"""Models of a metric over the unit cube. A surrogate is anything with `Surrogate.fit`."""

from keras_revopt.surrogates.backend import Backend
from keras_revopt.surrogates.base import Fit, Observations, Posterior, Surrogate
from keras_revopt.surrogates.gaussian_process import GaussianProcess
from keras_revopt.surrogates.kernels import DerivativeMatern, Matern
from keras_revopt.surrogates.warp import Scale, Warp

__all__ = [
    "Backend",
    "DerivativeMatern",
    "Fit",
    "GaussianProcess",
    "Matern",
    "Observations",
    "Posterior",
    "Scale",
    "Surrogate",
    "Warp",
]
