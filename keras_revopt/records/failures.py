"""Telling a bug that fails every trial from a space with bad regions."""

from keras_revopt.records.trial import FAILED, Trial

MAX_FAILURES = 6


class FailureWatch:
    """Counts a run's failures until its first result, after which none ends it.

    A result of NaN counts a third of an exception, since much of a sound space may diverge.
    """

    def __init__(self, limit: int = MAX_FAILURES) -> None:
        self._limit = limit
        self._thirds = self.count = 0
        self._succeeded = False

    def note(self, trial: Trial) -> None:
        if trial.status == FAILED:
            self.count += 1
            self._thirds += 1 if trial.metrics else 3
        else:
            self._succeeded = True

    @property
    def hopeless(self) -> bool:
        return not self._succeeded and self._thirds >= 3 * self._limit
