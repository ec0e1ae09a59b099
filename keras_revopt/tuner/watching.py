"""Views of a trial's hyperparameters that follow where each value goes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.records.keras_tuner_config import from_hyperparameter, unconditional
from keras_revopt.records.parameters import CONTINUOUS, Range
from keras_revopt.tuner.hyperparameters import HyperParameters
from keras_revopt.unroll.hyperparameters import as_floats

NUDGE = 2e-3  # of a float's range, on its own scale


class _Logged(MutableMapping[str, Any]):
    def __init__(self, values: dict[str, Any], log: dict[str, Any]) -> None:
        self._values, self._log = values, log

    def __getitem__(self, name: str) -> Any:
        self._log[name] = self._values[name]
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def copy(self) -> dict[str, Any]:
        return dict(self)


def logging_reads(hp: HyperParameters, log: dict[str, Any]) -> HyperParameters:
    """A view of `hp` that enters in `log` each value that is read, in whatever way."""
    view = HyperParameters()
    view.__dict__.update(vars(hp), values=_Logged(hp.values, log))
    return view


class Watching(HyperParameters):
    """A view of `hp` whose floats are the scalar `tensors`, which `tape` watches."""

    def __init__(
        self,
        hp: HyperParameters,
        tape: tf.GradientTape | None = None,
        unwatched: Collection[str] = (),
    ) -> None:
        self.__dict__.update(vars(hp))
        self.tensors: dict[str, tf.Tensor] = {}
        self._tape, self._unwatched = tape, unwatched

    def _retrieve(self, entry: Any) -> Any:
        value = super()._retrieve(entry)
        return self._tensor(entry.name) if value is not None and _is_float(entry) else value

    def get(self, name: str) -> Any:
        value, name = super().get(name), self._get_name(name)
        return self._tensor(name) if _is_float(self._entry(name)) else value

    def _entry(self, name: str) -> Any:
        return next(filter(self.is_active, self._hps[name]), None)

    def _tensor(self, name: str) -> tf.Tensor:
        if name not in self.tensors:
            self.tensors[name] = tf.constant(self.values[name], keras.config.floatx())
            if self._tape and name not in self._unwatched:
                self._tape.watch(self.tensors[name])
        return self.tensors[name]

    def ranges(self, names: Iterable[str] | None = None) -> dict[str, Range]:
        """Those of `names`, or of `tensors`, that are continuous: not stepped, fixed or listed."""
        entries = map(self._entry, self.tensors if names is None else names)
        parameters = [unconditional(from_hyperparameter(e)) for e in entries if _is_float(e)]
        return {p.name: p for p in parameters if isinstance(p, Range) and p.kind == CONTINUOUS}


def _is_float(entry: Any) -> bool:
    return type(entry).__name__ == "Float"


def escaping(
    training: Callable[[HyperParameters], Any], hp: HyperParameters, ranges: Mapping[str, Range]
) -> list[str]:
    """The floats that affect `training(hp)` by a way that a tape misses, such as `float(rate)`.

    Compares the tape's derivative of every number returned with finite differences: for all floats
    at once, and only if that fails for each.
    """
    # Unequal nudges, so that the effects of two floats do not cancel.
    nudges = dict(zip(ranges, np.linspace(NUDGE / 2, NUDGE, len(ranges)), strict=True))
    stops = {}  # each float's value, between one just below and one just above
    for name, span in ranges.items():
        unit = np.clip(span.to_units(np.array([hp.values[name]]))[0, 0], NUDGE, 1 - NUDGE)
        stops[name] = span.relaxed(unit + nudges[name] * np.array([-1, 0, 1])).tolist()

    def moved(names: Collection[str], side: int) -> HyperParameters:
        values = {name: stop[1 + side * (name in names)] for name, stop in stops.items()}
        return HyperParameters.of(hp.space, hp.values | values)

    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            watching = Watching(moved((), 0), inner)
            centre = _vectors(training(watching))
        # The pull-back is linear in these, so its derivative for them is the push-forward.
        dummies = [tf.zeros_like(vector) for vector in centre]
        outer.watch(dummies)
        pulled = inner.gradient(centre, watching.tensors, dummies) if centre else {}

    def is_followed(names: Collection[str]) -> bool:
        below, above = (_vectors(training(Watching(moved(names, side)))) for side in (-1, 1))
        if any([v.shape for v in side] != [v.shape for v in centre] for side in (below, above)):
            return False
        pushed = [0.0] * len(centre)
        if reached := [name for name in names if pulled.get(name) is not None]:
            sources = [pulled[name] for name in reached]
            strides = [tf.cast((stops[n][2] - stops[n][0]) / 2, pulled[n].dtype) for n in reached]
            pushed = outer.gradient(sources, dummies, strides, unconnected_gradients="zero")
        return all(map(_agrees, pushed, below, centre, above))

    return [] if is_followed(ranges) else [name for name in ranges if not is_followed([name])]


def _vectors(settings: Mapping[str, Any]) -> list[tf.Tensor]:
    return [tf.reshape(part, [-1]) for part in tf.nest.flatten(as_floats(settings, tf.float64))]


def _agrees(*vectors: Any) -> bool:
    """Whether a change lies between the one-sided differences, as it does even at a kink."""
    change, below, centre, above = map(np.asarray, vectors)
    before, after = centre - below, above - centre
    rounding = 1e-6 * np.abs(centre) + 2e-7 * np.abs(centre).max(initial=0)
    room = np.abs(after - before) / 2 + 0.01 * np.abs(change) + rounding
    return bool((np.abs(change - (before + after) / 2) <= room).all())
