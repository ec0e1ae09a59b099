"""Studies whose truth is known, for the tests of plots, reports and the command line."""

import math

import keras_revopt as kr
from keras_revopt.benchmarks.problem import between, floats, one_of

MARKUP = '</script><img src=x onerror="window.ran=1"><b>$x$</b>&amp;'


def filled(parameters, function, count, objectives=None, **options):
    """A study of Sobol trials; a function that returns None fails its trial."""
    objectives = objectives or {"loss": "min"}
    study = kr.Study(parameters, objectives, seed=0, strategy=kr.strategies.Sobol(), **options)
    for trial in study.ask(count):
        if (metrics := function(trial.parameters)) is None:
            study.fail(trial, "Traceback\n  ...\nOutOfMemory: too wide")
        else:
            study.tell(trial, metrics)
    return study


def plane(count=24, direction="min", **options):
    """3 x1 + x2, to which x3 adds nothing."""

    def height(p):
        return {"loss": 3 * p["x1"] + p["x2"]}

    return filled(floats([(0, 1)] * 3), height, count, {"loss": direction}, **options)


def training_metrics(p):
    if p["units"] > 200:
        return None
    loss = 0.1 + 0.2 * (math.log10(p["rate"]) + 3) ** 2 + 2 / p["units"]
    loss += {"adam": 0.0, "sgd": 3.0, "rmsprop": 0.5}[p["optimizer"]] - p.get("momentum", 0)
    return {"loss": loss, "latency": p["units"] / 8}


def training(count=40, **options):
    """Log, integer, categorical, conditional and fixed parameters; a limit; failures."""
    parameters = [
        between("rate", 1e-5, 1.0, log=True),
        between("units", 8, 256, log=True),
        one_of("optimizer", {"adam": [], "sgd": ["momentum"], "rmsprop": []}),
        between("momentum", 0.0, 1.0),
        {"name": "epochs", "type": "fixed", "value": 3},
    ]
    return filled(parameters, training_metrics, count, constraints=["latency <= 10"], **options)


def marked_up(**options):
    """Markup in a parameter's name, in a value, in a metric's name and in a failure's message."""
    parameters = [between(f"x {MARKUP}", 0.0, 1.0), one_of("kind", [MARKUP, "plain"])]
    metric = f"loss {MARKUP}"

    def function(p):
        return {metric: p[f"x {MARKUP}"] + (p["kind"] == "plain")}

    study = filled(parameters, function, 30, {metric: "min"}, **options)
    study.fail(study.ask()[0], MARKUP)
    return study
