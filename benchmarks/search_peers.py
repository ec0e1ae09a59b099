"""Ax, Optuna and keras-tuner as benchmark methods, each with its defaults."""

import logging
import math
import tempfile
import warnings
from collections import deque


def _parents(problem):
    """Maps each conditional parameter to its parent and the values that turn it on."""
    parents = {}
    for parameter in problem.parameters:
        for value, names in parameter.get("dependents", {}).items():
            for name in names:
                parents.setdefault(name, (parameter["name"], []))[1].append(value)
    return parents


def _is_integer(parameter):
    return isinstance(parameter["bounds"][0], int)


def _failed(metrics):
    return not all(map(math.isfinite, metrics.values()))


class _OneAtATime:
    """A peer that treats a batch as trials that are pending."""

    def ask(self, count):
        return [found for _ in range(count) if (found := self._next()) is not None]


class Ax:
    def __init__(self, problem, seed):
        import torch
        from ax.api.client import Client
        from ax.utils.common.logger import set_ax_logger_levels

        set_ax_logger_levels(logging.ERROR)
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        self.client = Client(random_seed=seed)
        self.client.configure_experiment([self._config(p) for p in problem.parameters])
        thresholds = [
            f"{name} <= {bound}"
            for name, bound in zip(problem.objectives, problem.reference, strict=False)
        ]
        self.client.configure_optimization(
            ", ".join(f"-{name}" for name in problem.objectives), problem.constraints + thresholds
        )
        self.pending = deque()

    @staticmethod
    def _config(parameter):
        from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig

        if parameter["type"] == "range":
            return RangeParameterConfig(
                parameter["name"],
                tuple(parameter["bounds"]),
                "int" if _is_integer(parameter) else "float",
                scaling="log" if parameter["log_scale"] else "linear",
            )
        return ChoiceParameterConfig(
            parameter["name"],
            parameter["values"],
            type(parameter["values"][0]).__name__,
            parameter["is_ordered"],
            parameter.get("dependents"),
        )

    def ask(self, count):
        trials = self.client.get_next_trials(count)
        self.pending.extend(trials)
        return [dict(parameters) for parameters in trials.values()]

    def tell(self, metrics, gradients):
        if _failed(metrics):
            self.client.mark_trial_abandoned(self.pending.popleft())
        else:
            self.client.complete_trial(self.pending.popleft(), metrics)


class Optuna(_OneAtATime):
    def __init__(self, problem, seed):
        import optuna

        optuna.logging.set_verbosity(logging.ERROR)
        warnings.simplefilter("ignore")
        self.problem, self.parents, self.pending = problem, _parents(problem), deque()
        self.study = optuna.create_study(
            directions=["minimize"] * len(problem.objectives),
            sampler=self._sampler(optuna.samplers, seed),
        )

    def _sampler(self, samplers, seed):
        excess = (lambda trial: trial.user_attrs["excess"]) if self.problem.limits else None
        return samplers.GPSampler(seed=seed, constraints_func=excess)

    def _next(self):
        trial = self.study.ask()
        for parameter in self.problem.parameters:
            name = parameter["name"]
            if name in self.parents:
                parent, values = self.parents[name]
                if trial.params.get(parent) not in values:
                    continue
            if parameter["type"] == "choice":
                trial.suggest_categorical(name, parameter["values"])
            else:
                suggest = trial.suggest_int if _is_integer(parameter) else trial.suggest_float
                suggest(name, *parameter["bounds"], log=parameter["log_scale"])
        self.pending.append(trial)
        return trial.params

    def tell(self, metrics, gradients):
        trial = self.pending.popleft()
        trial.set_user_attr("excess", [metrics[k] - v for k, v in self.problem.limits.items()])
        self.study.tell(trial, [metrics[name] for name in self.problem.objectives])


class Random(Optuna):
    def _sampler(self, samplers, seed):
        return samplers.RandomSampler(seed=seed)


class KerasTuner(_OneAtATime):
    """The Oracle of `keras_tuner.BayesianOptimization`, driven as its Tuner drives it."""

    def __init__(self, problem, seed):
        import keras_tuner

        warnings.simplefilter("ignore")
        space, parents = keras_tuner.HyperParameters(), _parents(problem)
        for parameter in problem.parameters:
            name = parameter["name"]
            parent, values = parents.get(name, (None, None))
            condition = {"parent_name": parent, "parent_values": values}
            if parameter["type"] == "choice":
                space.Choice(name, parameter["values"], parameter["is_ordered"], **condition)
            else:
                declare = space.Int if _is_integer(parameter) else space.Float
                sampling = "log" if parameter["log_scale"] else "linear"
                declare(name, *parameter["bounds"], sampling=sampling, **condition)
        self.oracle = keras_tuner.oracles.BayesianOptimizationOracle(
            keras_tuner.Objective(problem.objectives[0], "min"),
            max_trials=problem.trials,
            seed=1000 * (seed + 1),  # 0 means unseeded, and each draw adds one to the seed
            hyperparameters=space,
        )
        self.directory = tempfile.TemporaryDirectory()
        self.oracle._set_project_dir(self.directory.name, "search")
        self.oracle.verbose = 0
        self.pending = deque()

    def _next(self):
        trial = self.oracle.create_trial(f"worker{len(self.oracle.trials)}")
        if trial.status != "RUNNING":
            return None
        self.pending.append(trial)
        return dict(trial.hyperparameters.values)

    def tell(self, metrics, gradients):
        trial = self.pending.popleft()
        self.oracle.update_trial(trial.trial_id, metrics)
        trial.status = "COMPLETED"
        self.oracle.end_trial(trial)


PEERS = {"random": Random, "optuna": Optuna, "ax": Ax, "keras-tuner": KerasTuner}
