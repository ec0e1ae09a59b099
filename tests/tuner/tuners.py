"""Tuners without training, and ways to run them in other processes."""

import multiprocessing
import os
import time

import keras_tuner

import keras_revopt as kr

# Children fork from one process that has imported keras-tuner, which saves seconds for each.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["keras_tuner", "scipy.stats"])


class StockTuner(keras_tuner.Tuner):
    def __init__(self, oracle, function, **kwargs):
        self.function = function
        super().__init__(oracle, **kwargs)

    def run_trial(self, trial, **kwargs):
        return self.function(trial.hyperparameters)


class OurTuner(kr.BayesianTuner):
    def __init__(self, function, **kwargs):
        self.function = function
        super().__init__(**kwargs)

    def run_trial(self, trial, **kwargs):
        return self.function(trial.hyperparameters)


def make(function, directory, stock=True, declare=None, overwrite=False, **arguments):
    """A tuner that calls `function(hp)`. `declare(hp)` plays the part of `build`."""
    arguments = {"seed": 0, "strategy": kr.strategies.Sobol(), **arguments}
    place = {"directory": directory, "project_name": "p", "overwrite": overwrite}
    if stock:
        return StockTuner(kr.BayesianOracle(**arguments), function, hypermodel=declare, **place)
    return OurTuner(function, hypermodel=declare, **arguments, **place)


def search(*args, **kwargs):
    tuner = make(*args, **kwargs)
    tuner.search(verbose=0)
    return tuner


def bowl(hp):
    loss = (hp.Float("x", -1.0, 1.0) - 0.3) ** 2
    if hp.Boolean("deep"):
        loss += hp.Int("late", 0, 100) / 1000
    return loss


def search_bowl(directory, trials, stock):
    search(bowl, directory, stock, max_trials=trials)


def assume(role, port):
    """Makes this process the chief or a worker of a search on this machine."""
    os.environ.update(
        KERASTUNER_TUNER_ID=role,
        KERASTUNER_ORACLE_IP="127.0.0.1",
        KERASTUNER_ORACLE_PORT=str(port),
        no_grpc_proxy="127.0.0.1",
    )


def take_part(role, port, directory, stock, behaviour="work"):
    assume(role, port)

    def function(hp):
        (directory / f"{role}.began").write_text(repr(hp.values))
        if behaviour == "raise":
            raise ZeroDivisionError("the real cause")
        time.sleep(600 if behaviour == "hang" else 0.01)
        return bowl(hp)

    try:
        search(function, directory, stock, declare=bowl, max_trials=8, worker_timeout=1.5)
    except RuntimeError as error:
        (directory / f"{role}.error").write_text(str(error))
