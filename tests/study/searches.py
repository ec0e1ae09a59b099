"""Searches that need no TensorFlow, so that other processes start quickly."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import keras_revopt as kr

ROOT = Path(__file__).parents[2]
X = {"name": "x", "type": "range", "bounds": [-1.0, 1.0]}
N = {"name": "n", "type": "range", "bounds": [1, 4]}


def make(parameters=(X, N), objectives=None, **arguments):
    arguments = {"seed": 0, "strategy": kr.strategies.Random(), **arguments}
    return kr.Study(parameters, objectives or {"loss": "min"}, **arguments)


def bowl(parameters):
    return (parameters["x"] - 0.3) ** 2 + abs(parameters["n"] - 2)


def slow_bowl(parameters):
    time.sleep(0.01)
    return bowl(parameters)


def drifting(request):
    """Depends on the results, the seed and its own state, so any loss changes what follows."""
    request.state["reach"] = 0.99 * request.state.get("reach", 0.4)
    if not request.completed.any():
        return request.space.sample(request.count, request.seed)
    best = request.points[np.nanargmax(request.scores[:, 0])]
    random = np.random.default_rng(request.seed)
    return random.normal(best, request.state["reach"], (request.count, len(best)))


def optimize(function=bowl, **arguments):
    arguments = {"seed": 0, "strategy": drifting, "verbose": 0, "minimize": True, **arguments}
    return kr.optimize([X, N], function, **arguments)


def start(code, *arguments):
    """Runs `code` in a new Python that has this module's names, with pipes to and from it."""
    command = [sys.executable, "-u", "-c", f"from tests.study.searches import *\n{code}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*command, *map(str, arguments)], cwd=ROOT, text=True, **pipes)


def run(code, *arguments):
    with start(code, *arguments) as process:
        return process.communicate(timeout=120)[0]
