"""Opening the study of a keras-tuner project, new or resumed."""

from pathlib import Path
from typing import Any

from keras_revopt.records import Goals, Trial
from keras_revopt.records.settings import check_count
from keras_revopt.strategies.base import Request, Strategy
from keras_revopt.strategies.sampling import Sobol
from keras_revopt.study import Study
from keras_revopt.tuner import project
from keras_revopt.tuner.hyperparameters import Declarations


def open_study(
    directory: Path | None,
    declarations: Declarations,
    inherit: str,
    initial_points: int | None,
    strategy: Strategy | None,
    **arguments: Any,
) -> Study:
    """`inherit` says which stored parameters join `declarations`: "all", "late" or "none"."""
    trials: list[Trial] = []
    foreign: list[Trial] = []
    stored: list[dict[str, Any]] = []
    if directory:
        try:
            earlier = Study.load(directory, read_only=True)
            trials, stored = earlier.trials, earlier.space.declarations()
        except FileNotFoundError:
            pass
        if not trials:
            foreign, stored = project.read_foreign_trials(directory, Goals(arguments["objectives"]))
    late = {n for t in trials or foreign for n in t.extras.get(project.NOTES, {}).get("late", ())}
    if inherit != "none":
        declarations.inherit(d for d in stored if inherit == "all" or d["name"] in late)
    if initial_points is not None:
        strategy = _AfterSobol(check_count("num_initial_points", initial_points, 0), strategy)
    metrics = [name for trial in foreign for name in trial.metrics]
    parameters = declarations.parameters()
    study = Study(parameters, directory=directory, strategy=strategy, metrics=metrics, **arguments)
    study.restore(foreign)
    return study


class _AfterSobol:
    """Hands over to a strategy, or to the default one, after `count` quasi-random trials."""

    def __init__(self, count: int, strategy: Strategy | None) -> None:
        self._count, self._given = count, strategy
        self._default: tuple[Any, Strategy] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._given, name)

    def __call__(self, request: Request) -> Any:
        from keras_revopt import strategies

        if len(request.trials) < self._count:
            return Sobol()(request)
        if self._given:
            return self._given(request)
        if self._default is None or self._default[0] is not request.space:
            self._default = request.space, strategies.default_strategy(request.space, request.goals)
        return self._default[1](request)
