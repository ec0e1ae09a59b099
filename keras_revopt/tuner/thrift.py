"""Whether a trial's backward pass, which costs about three training runs, is worth making."""

import numpy as np

from keras_revopt.records import History

RECENT = 6  # the differentiated trials that are judged
LEAST_CHAOTIC = 3
STEEP = 100.0  # a slope that would change the loss by all its size in a hundredth of a range


def worth_differentiating(history: History, metric: str, value: float) -> bool:
    """Whether to differentiate a trial whose `metric`, to be minimized, came out at `value`.

    A long run at a high rate is chaotic, and its exact derivatives are huge and say nothing. While
    half of the recent ones are like that, only a new best is differentiated. Those keep the
    record fresh, so all trials are differentiated again once the search finds calmer settings.
    """
    values = history.values(metric)
    told = np.isfinite(values)
    if not np.isfinite(value) or not told.any() or value < values[told].min():
        return bool(np.isfinite(value))
    recent = [t for t in history.trials if told[t.number] and t.gradients.get(metric)][-RECENT:]
    slopes = np.abs(history.gradients(metric)[[trial.number for trial in recent]])
    # A quantile, since one diverged run would make every slope look gentle.
    span = np.quantile(values[told], 0.75, method="lower") - values[told].min()
    limit = STEEP * max(span, abs(values[told].min()))
    chaotic = [
        not np.isfinite(list(trial.gradients[metric].values())).all() or (row > limit).any()
        for trial, row in zip(recent, slopes, strict=True)
    ]
    return sum(chaotic) < LEAST_CHAOTIC
