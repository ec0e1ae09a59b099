"""Small searches for the strategies' tests."""

import numpy as np

import keras_revopt as kr


def between(name, low=0.0, high=1.0, **more):
    return {"name": name, "type": "range", "bounds": [low, high], **more}


def one_of(name, values, **more):
    return {"name": name, "type": "choice", "values": values, "is_ordered": False, **more}


def cube(size):
    return [between(f"x{i}") for i in range(size)]


SQUARE = [between("x"), between("y")]


def bowl(p):
    return (p["x"] - 0.8) ** 2 + 2 * (p["y"] - 0.3) ** 2


def advance(study, function, trials, batch=1):
    """Runs `trials` more; `function` gives a loss, metrics, or `(metrics, gradients)`."""
    for _ in range(trials // batch):
        for trial in study.ask(batch):
            result = function(trial.parameters)
            result = result if isinstance(result, tuple) else (result,)
            study.tell(trial, *result)
    return study


def search(function, trials, parameters=SQUARE, batch=1, objectives=None, seed=0, **options):
    study = kr.Study(parameters, objectives or {"loss": "min"}, seed=seed, **options)
    return advance(study, function, trials, batch)


def lowest(study):
    return study.best().metrics["loss"]


def column(study, name):
    return np.array([trial.parameters[name] for trial in study.trials])
