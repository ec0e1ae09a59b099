"""A training task as a benchmark problem, with and without hypergradients."""

from functools import cache

import tensorflow as tf
from plain_training import compile_loss, compile_training

import keras_revopt as kr
from keras_revopt.benchmarks.searcher import StudySearcher
from keras_revopt.tuner.thrift import worth_differentiating


class WithHypergradients(StudySearcher):
    """The search of `HypergradientTuner`, on trainers that all the seeds can share."""

    def tell(self, metrics, backward):
        wanted = worth_differentiating(self.study.history(), "loss", metrics["loss"])
        super().tell(metrics, backward() if wanted else None)


class Trials:
    """Runs a task's trials, and compiles once for each architecture."""

    def __init__(self, task):
        self.task = task
        self.floats = [p["name"] for p in task.parameters if p["type"] == "range"]
        self._model = cache(task.build)
        self._loss = cache(compile_loss)
        self._plain = cache(lambda model: compile_training(task, model))
        self._trainer = cache(lambda model: kr.UnrolledTrainer(model, **trainer_arguments(task)))

    def problem(self, trials):
        task = self.task
        return kr.benchmarks.Problem(
            task.name, task.parameters, self.plain, trials, with_gradients=self.differentiated
        )

    def plain(self, settings):
        """A diverged run counts as guessing: NaN and huge losses would spoil the peers' models."""
        model, floats = self._prepare(settings)
        weights = self._plain(model)(self.task.hyperparameters(floats, model))
        loss, test = (self._loss(model)(weights, data) for data in self.task.splits[1:])
        return {"loss": loss if loss < self.task.ceiling else self.task.ceiling, "test": test}

    def differentiated(self, settings):
        """The metrics, and a function that makes the backward pass."""
        model, floats = self._prepare(settings)
        trainer, (training, validation, test) = self._trainer(model), self.task.splits
        with tf.GradientTape() as tape:
            tape.watch(floats)
            state = trainer.train(*training, self.task.hyperparameters(floats, model))
            loss = trainer.evaluate(state, *validation)
        metrics = {"loss": float(loss), "test": self._loss(model)(list(state.weights), test)}
        return metrics, lambda: {"loss": tape.gradient(loss, floats)}

    def _prepare(self, settings):
        floats = {name: tf.constant(settings[name], "float32") for name in self.floats}
        return self._model(**self.task.choices(settings)), floats


def trainer_arguments(task):
    names = "steps", "batch_size", "loss", "penalty"
    return {name: getattr(task, name) for name in names} | {"shuffle": False}
