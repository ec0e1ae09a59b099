"""Models of a metric over the unit cube. A surrogate is anything with `Surrogate.fit`."""

from keras_revopt.surrogates.backend import Backend
from keras_revopt.surrogates.base import Fit, Observations, Posterior, Surrogate
from keras_revopt.surrogates.deep import DeepGaussianProcess, DeepKernel
from keras_revopt.surrogates.gaussian_process import GaussianProcess
from keras_revopt.surrogates.kernels import DerivativeMatern, Matern
from keras_revopt.surrogates.multitask import MultiTaskGaussianProcess
from keras_revopt.surrogates.sparse import SparseGaussianProcess
from keras_revopt.surrogates.warp import Scale, Warp

__all__ = [
    "Backend",
    "DeepGaussianProcess",
    "DeepKernel",
    "DerivativeMatern",
    "Fit",
    "GaussianProcess",
    "Matern",
    "MultiTaskGaussianProcess",
    "Observations",
    "Posterior",
    "Scale",
    "SparseGaussianProcess",
    "Surrogate",
    "Warp",
]
