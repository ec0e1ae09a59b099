"""What a strategy is given and what it returns."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from keras_revopt.records import Goals, History, Space, Trial


class Request(History):
    """A study's history, with a request for `count` more points.

    Attributes:
        count: how many points are wanted.
        study_seed: the same for all requests of a study.
        seed: derived from `study_seed` and the number of the next trial.
        state: JSON data, as the last `ask` left it. Changes are saved together with the new
            trials, so a strategy that keeps its memory here resumes exactly.
        related: the finished trials of related studies, encoded in this study's space.
    """

    def __init__(
        self,
        space: Space,
        goals: Goals,
        trials: Sequence[Trial] = (),
        points: np.ndarray | None = None,
        *,
        count: int = 1,
        study_seed: int = 0,
        state: dict[str, Any] | None = None,
        related: Sequence[History] = (),
    ) -> None:
        super().__init__(space, goals, trials, points)
        self.count, self.study_seed, self.related = count, study_seed, related
        self.seed = int(np.random.SeedSequence([study_seed, len(trials)]).generate_state(1)[0] >> 1)
        self.state = {} if state is None else state


class Strategy(Protocol):
    """Any callable from a `Request` to points `[count, d]` or to parameter dictionaries.

    The study rounds the points. It replaces those that break a constraint or were tried before,
    and any that are missing, by untried random ones. A strategy may also have:

    - `repeats = True`, to be allowed configurations that were tried before;
    - `predict(request, points)`, giving `{metric: (mean [n], standard deviation [n])}`;
    - `should_stop(request, trial)`, to judge a running trial by its curve.

    Example:
        >>> def near_the_best(request):
        ...     if not request.completed.any():
        ...         return request.space.sample(request.count, request.seed)
        ...     best = request.points[np.nanargmax(request.scores[:, 0])]
        ...     random = np.random.default_rng(request.seed)
        ...     return random.normal(best, 0.1, (request.count, len(best)))
    """

    def __call__(self, request: Request, /) -> np.ndarray | Sequence[Mapping[str, Any]]: ...
