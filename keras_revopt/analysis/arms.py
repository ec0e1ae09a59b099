"""Arms: the few configurations of an A/B test or a bandit, each measured many times."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_revopt.analysis import style
from keras_revopt.analysis.style import Figure, show, text
from keras_revopt.analysis.view import Source, View
from keras_revopt.records import Choice
from keras_revopt.strategies.arms import MOST_ARMS, Arms, has_control
from keras_revopt.strategies.bandit import Bandit

MOST_PLOTTED = 40  # the best arms, and the control


@dataclass(frozen=True)
class ArmEffect:
    """One arm's results for one metric. Intervals hold 95% of the posterior.

    Attributes:
        count: its completed trials.
        observed: their pooled mean and its standard error.
        shrunk: the mean and standard deviation once shrunk towards the other arms.
        effect, interval: the shrunk mean less the control's.
        relative_effect, relative_interval: the same as a share of the control's size; NaN if the
            control's mean may be zero.
        chance_better: the probability that it beats the control.
        weight: its share of the next batch.
    """

    parameters: dict[str, Any]
    is_control: bool
    count: int
    observed: tuple[float, float]
    shrunk: tuple[float, float]
    effect: float
    interval: tuple[float, float]
    relative_effect: float
    relative_interval: tuple[float, float]
    chance_better: float
    weight: float


def has_arms(view: View) -> bool:
    """Whether the study is a bandit. A stored one shows it by how often it repeats itself."""
    if view.space.continuous.any() or view.space.size > MOST_ARMS:
        return False
    if has_control(view.space) or isinstance(view.study._strategy, Bandit):
        return True  # Asking for `study.strategy` would load TensorFlow for the default one.
    asked = np.array([trial.started is not None for trial in view.history.trials], bool)
    return bool(asked.sum() >= 2 * view.space.size > 2)


def arm_effects(
    study: Source, metric: str | None = None, control: Mapping[str, Any] | None = None
) -> list[ArmEffect]:
    """Each arm's shrunk mean, its effect relative to the control, and its allocation weight.

    Args:
        metric: by default the first objective.
        control: the parameters of the arm to compare with. By default each choice has its
            `"control"` value, or else its first.

    Example:
        >>> {a.parameters["button"]: a.weight for a in arm_effects(study)}  # doctest: +SKIP
    """
    view = View.of(study)
    metric, arms = view.metric(metric), Arms(view.history)
    base, measured, belief = _control(arms, control), arms.measured(metric), arms.belief(metric)
    if belief is None:
        raise ValueError(f"No arm has a result for {metric!r} yet. Tell or attach one first.")
    own, rng = view.study.strategy, np.random.default_rng(view.history.seed)
    weights = (own if isinstance(own, Bandit) else Bandit()).weights(arms, rng)
    (means, deviations), drawn = belief.moments, belief.draw(rng)
    effects, differences = means - means[base], drawn - drawn[:, [base]]
    intervals = np.quantile(differences, [0.025, 0.975], axis=0).T
    shares = np.full((3, len(means)), math.nan)
    if abs(means[base]) > 3 * deviations[base]:
        shares[0] = effects / abs(means[base])
        shares[1:] = np.quantile(differences / np.abs(drawn[:, [base]]), [0.025, 0.975], axis=0)
    chances = (view.sign(metric) * differences > 0).mean(0)
    return [
        ArmEffect(
            parameters,
            is_control=arm == base,
            count=int(measured.trials[arm]),
            observed=(float(measured.mean[arm]), float(measured.error[arm])),
            shrunk=(float(means[arm]), float(deviations[arm])),
            effect=float(effects[arm]),
            interval=tuple(intervals[arm].tolist()),
            relative_effect=float(shares[0, arm]),
            relative_interval=tuple(shares[1:, arm].tolist()),
            chance_better=float(chances[arm]),
            weight=float(weights[arm]),
        )
        for arm, parameters in enumerate(view.space.decode(arms.points))
    ]


def plot_arm_effects(
    study: Source, metric: str | None = None, control: Mapping[str, Any] | None = None
) -> Figure:
    """Each arm's effect relative to the control, as observed and once shrunk, best on top."""
    view = View.of(study)
    metric = view.metric(metric)
    title = f"Effect on {text(metric)}, against the control"
    if Arms(view.history).belief(metric) is None:
        return style.blank(title, "No trial has completed yet.")
    ranked = sorted(arm_effects(view, metric, control), key=lambda a: view.sign(metric) * a.effect)
    (base,) = (arm for arm in ranked if arm.is_control)
    shown = [
        a for place, a in enumerate(ranked) if a is base or place >= len(ranked) - MOST_PLOTTED
    ]
    is_relative = math.isfinite(base.relative_effect)
    middle, low, high = np.transpose(
        [
            (a.relative_effect, *a.relative_interval) if is_relative else (a.effect, *a.interval)
            for a in shown
        ]
    )
    observed = np.array([arm.observed[0] for arm in shown]) - base.observed[0]
    places = list(range(len(shown)))
    common = {"type": "scatter", "mode": "markers", "y": places, "hoverinfo": "text"}
    common["text"] = [_describe(arm) for arm in shown]
    traces = [
        {
            **common,
            "name": "observed",
            "x": observed / abs(base.shrunk[0]) if is_relative else observed,
            "marker": {"color": style.GREY, "symbol": "circle-open", "size": 9},
        },
        {
            **common,
            "name": "shrunk, with 95% interval",
            "x": middle,
            "error_x": {"array": high - middle, "arrayminus": middle - low, "thickness": 1.5},
            "marker": {"color": style.BLUE, "size": 9},
        },
    ]
    labels = [
        ", ".join(f"{n} = {show(v)}" for n, v in arm.parameters.items() if n in view.searched)
        + (" (control)" if arm.is_control else "")
        for arm in shown
    ]
    return style.figure(
        title,
        traces,
        xaxis={"tickformat": "+.1%" if is_relative else "", "zerolinecolor": style.ORANGE},
        yaxis={**style.labelled(labels), "zeroline": False},
        legend=style.LEGEND_BELOW,
        height=200 + 26 * len(shown),
    )


def _describe(arm: ArmEffect) -> str:
    chance = "" if arm.is_control else f"<br>beats the control with chance {arm.chance_better:.0%}"
    return (
        f"mean {arm.shrunk[0]:.4g} ± {arm.shrunk[1]:.2g} from {arm.count} trials{chance}"
        f"<br>{arm.weight:.0%} of the next batch"
    )


def _control(arms: Arms, given: Mapping[str, Any] | None) -> int:
    space = arms.history.space
    declared = {
        p.name: p.values[p.control]
        for p in space.parameters
        if isinstance(p, Choice) and p.control is not None
    }
    wanted = declared if given is None else given
    for arm, parameters in enumerate(space.decode(arms.points)):
        if set(wanted) <= set(space.names) and all(
            parameters.get(name, value) == value for name, value in wanted.items()
        ):
            return arm
    raise ValueError(
        f"The control must be one of the arms, such as {space.decode(arms.points[:1])[0]}. "
        f"Received: {dict(wanted)}"
    )
