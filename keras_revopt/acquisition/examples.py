"""The search's two inner programs on made-up data, to check and time a device with."""

from typing import Any

import numpy as np

from keras_revopt.acquisition.functions import LogNoisyExpectedImprovement
from keras_revopt.acquisition.scorer import CLIMBED_AT_ONCE, Beliefs, Scorer
from keras_revopt.surrogates import Backend, GaussianProcess, Observations, Scale
from keras_revopt.surrogates.backend import Program, Tensor
from keras_revopt.surrogates.likelihood import surprise_and_gradient
from keras_revopt.surrogates.priors import Prior
from keras_revopt.surrogates.rows import value_rows


def example_programs(
    backend: Backend, trials: int = 100, columns: int = 6, candidates: int = CLIMBED_AT_ONCE
) -> dict[str, tuple[Program, np.ndarray]]:
    """The likelihood and the acquisition, each with its gradient, and an argument for each.

    Example:
        ```python
        program, x = example_programs(Backend(jit_compile=True))["acquisition"]
        values, gradients = program(x)
        function, arguments = program.export(x)  # the tf.function and its tensors
        ```
    """
    rng = np.random.default_rng(0)
    points = rng.random((trials, columns))
    values = np.sin(4 * points).sum(1) + rng.normal(0, 0.1, trials)
    data, scale = Observations(points, values), Scale.of(values)
    prior = Prior(data, scale, warp=True)
    likelihood = backend.bind(surprise_and_gradient, value_rows(data, scale, backend))

    # Held at the prior's hyperparameters, so that every backend scores the same model.
    kept = {"fitted": trials, "restarted": trials, "span": scale.half_span}
    state = {"values": {**kept, "parameters": prior.start.tolist()}}
    fit = GaussianProcess().fit(data, state, backend)
    beliefs = Beliefs([fit], [], points[np.argsort(values)[:32]], values[:, None])
    scorer = Scorer(LogNoisyExpectedImprovement(), beliefs, points[:0], rng)
    return {
        "likelihood": (likelihood, prior.expand(prior.start)),
        "acquisition": (scorer.gradients_program, rng.random((candidates, columns))),
    }


def compiled_programs(
    trials: int = 100, columns: int = 6, dtype: str = "float64", candidates: int = CLIMBED_AT_ONCE
) -> dict[str, tuple[Any, list[Tensor]]]:
    """`example_programs` as XLA-compiled `tf.function`s, each with its flat list of arguments.

    Both return `(values, gradient)`. Rows are padded to a power of two. In float32, call or
    lower them inside `with surrogates.backend.full_float32`, as the search does.

    Example:
        ```python
        function, arguments = compiled_programs(256, 6)["likelihood"]
        surprise, gradient = function(*arguments)
        ```
    """
    programs = example_programs(Backend(True, dtype), trials, columns, candidates)
    return {name: program.export(x) for name, (program, x) in programs.items()}
