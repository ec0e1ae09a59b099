"""The diagnostics in plain words."""

from typing import NamedTuple

import numpy as np

from keras_revopt.analysis import listing
from keras_revopt.analysis.arms import arm_effects, has_arms
from keras_revopt.analysis.diagnostics import at_bounds, cross_validate
from keras_revopt.analysis.style import show
from keras_revopt.analysis.view import Source, View

LEAST_TO_JUDGE = 8  # with fewer results, a good rank correlation is too often luck
WELL, ROUGHLY = 0.7, 0.4  # rank correlations
LEAST_COVERAGE = 0.8
CONTENDERS = 256
SURE = 0.95


class Finding(NamedTuple):
    """A short statement, its evidence or advice, and whether it is good news."""

    headline: str
    detail: str
    good: bool


def findings(study: Source) -> list[Finding]:
    """What a reader should know before trusting the study's best trial and its plots."""
    view = View.of(study)
    if has_arms(view):
        return [*_against_control(view), *_failures(view)]
    verdicts = [_judge(view, metric) for metric in view.goal_metrics]
    return [*verdicts, *_luck(view), *_bounds(view), *_failures(view)]


def _judge(view: View, metric: str) -> Finding:
    check = cross_validate(view, metric)
    if check is None or len(check.numbers) < LEAST_TO_JUDGE:
        reason = view.obstacle(metric) or (
            f"That takes at least {LEAST_TO_JUDGE} results."
            if check
            else "It makes no leave-one-out predictions."
        )
        return Finding(f"The model of {metric} cannot be judged.", reason, False)
    correlation, coverage = check.rank_correlation, check.covered.mean()
    evidence = (
        f"Predicting each result from the others gives a rank correlation of {correlation:.2f}, "
        f"and {coverage:.0%} of the results lie in their 95% intervals."
    )
    if correlation < ROUGHLY:
        advice = "Do not rely on its plots: the results may be mostly noise, or too few."
        return Finding(f"The model predicts {metric} poorly.", f"{evidence} {advice}", False)
    if coverage < LEAST_COVERAGE:
        advice = "Take its intervals as too narrow."
        return Finding(f"The model is too sure about {metric}.", f"{evidence} {advice}", False)
    if correlation < WELL:
        advice = "Read its plots for broad trends only."
        return Finding(f"The model predicts {metric} roughly.", f"{evidence} {advice}", False)
    return Finding(f"The model predicts {metric} well.", evidence, True)


def _against_control(view: View) -> list[Finding]:
    if (best := listing.best(view)) is None:
        return []
    arms = arm_effects(view)
    key = view.space.key(best.parameters)
    chosen = next(arm for arm in arms if view.space.key(arm.parameters) == key)
    if chosen.is_control:
        chance = max(arm.chance_better for arm in arms)
        detail = f"The likeliest other arm beats it with a chance of {chance:.0%}."
        return [Finding("The control is the best arm so far.", detail, chance <= 1 - SURE)]
    detail = f"The chance that it does is {chosen.chance_better:.0%}."
    if chosen.chance_better >= SURE:
        return [Finding("The best arm very likely beats the control.", detail, True)]
    return [Finding("The best arm may not beat the control.", f"{detail} Keep measuring.", False)]


def _luck(view: View) -> list[Finding]:
    """Whether the best result is better than the model thinks any repeat of it would be."""
    metric, leaders = view.objectives[0], view.ranking[:CONTENDERS]
    if len(leaders) < LEAST_TO_JUDGE or view.obstacle(metric):
        return []
    quantiles = view.interval(view.history.points[[trial.number for trial in leaders]], metric)
    sign, best = view.sign(metric), leaders[0]
    favourite = int(np.argmax(sign * quantiles[1]))
    if not favourite or sign * best.metrics[metric] <= (sign * quantiles[:, 0]).max():
        return []
    detail = (
        f"The model puts its {metric} at {show(quantiles[1, 0])} without the noise, and prefers "
        f"trial {leaders[favourite].number}, at {show(quantiles[1, favourite])}."
    )
    return [Finding("The best trial may have been lucky.", detail, False)]


def _bounds(view: View) -> list[Finding]:
    if not view.ranking:
        return []
    if sides := at_bounds(view):
        names = ", ".join(f"{name} is at or near its {side} bound" for name, side in sides.items())
        advice = f"{names}. Where a range can be widened, better values may lie beyond."
        return [Finding("The best trial lies at a bound.", advice, False)]
    return [Finding("The best trial lies inside the bounds.", "No range looks too narrow.", True)]


def _failures(view: View) -> list[Finding]:
    failed = [trial for trial in view.history.trials if trial.status == "failed"]
    if not failed:
        return []
    last_line = (failed[-1].message or "").strip().splitlines()[-1:]
    detail = "".join(f"The latest, trial {failed[-1].number}: {line[:300]}" for line in last_line)
    return [
        Finding(f"{len(failed):,} of {len(view.history.trials):,} trials failed.", detail, False)
    ]
