"""Real tuning tasks that take milliseconds a trial, on scikit-learn's bundled data."""

import importlib
from functools import cache
from typing import Any

import numpy as np

from keras_revopt.benchmarks.problem import Parameters, Problem, between, one_of


def sklearn(module: str) -> Any:
    """Imports a part of scikit-learn, or says how to get it."""
    try:
        return importlib.import_module(f"sklearn.{module}")
    except ImportError:
        raise ImportError(
            "This problem needs scikit-learn. Install it with: pip install 'keras-revopt[examples]'"
        ) from None


@cache
def _split(name: str, training_size: int) -> list[np.ndarray]:
    x, y = getattr(sklearn("datasets"), f"load_{name}")(return_X_y=True)
    split = sklearn("model_selection").train_test_split
    return split(x, y, train_size=training_size, random_state=0)


def _svm_error(p: Parameters) -> float:
    x, x_val, y, y_val = _split("digits", 300)
    return 1 - sklearn("svm").SVC(**p).fit(x / 16, y).score(x_val / 16, y_val)


def _boosting_error(p: Parameters) -> float:
    x, x_val, y, y_val = _split("diabetes", 250)
    p = {name.removesuffix("_function"): value for name, value in p.items()}
    model = sklearn("ensemble").GradientBoostingRegressor(n_estimators=50, random_state=0, **p)
    return 1 - model.fit(x, y).score(x_val, y_val)


PROBLEMS = [
    Problem(
        "svm-digits",
        [
            one_of("kernel", {"rbf": [], "poly": ["degree"], "sigmoid": ["coef0"]}),
            between("C", 1e-3, 1e3, log=True),
            between("gamma", 1e-5, 10.0, log=True),
            between("degree", 2, 5),
            between("coef0", -2.0, 2.0),
        ],
        _svm_error,
        trials=24,
    ),
    Problem(
        "boosting-diabetes",
        [
            between("learning_rate", 1e-3, 1.0, log=True),
            between("max_depth", 1, 8),
            between("min_samples_leaf", 1, 64, log=True),
            between("subsample", 0.2, 1.0),
            between("max_features", 0.1, 1.0),
            one_of("loss_function", ["squared_error", "huber"]),
        ],
        _boosting_error,
        trials=27,
    ),
]
