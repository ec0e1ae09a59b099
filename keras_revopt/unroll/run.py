"""A whole training run as one differentiable operation, right even if a reversal is not."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_revopt.rules import WEIGHT
from keras_revopt.unroll import hyperparameters, reversible
from keras_revopt.unroll.passes import Job, Outcome, Passes, seeded
from keras_revopt.unroll.plan import Plan, Planner
from keras_revopt.unroll.program import Nest, Tensor, bytes_of
from keras_revopt.unroll.step import Adjoint, Step, floats
from keras_revopt.unroll.stored import Stored
from keras_revopt.unroll.update import Update
from keras_revopt.unroll.vetting import Mode

logger = logging.getLogger(__name__)

_BOOKKEEPING = 64  # bytes of a state beside its registers: its health, and a seed from elsewhere


class Runner:
    """The engines of one `Step`, and the choice among them."""

    def __init__(self, step: Step, strategy: str, budget: int | None) -> None:
        self.step, self.strategy, self.budget = step, strategy, budget
        self.planner = planner_for(step.update, step.steps, step.batches.longest)
        self.stored = functools.cache(functools.partial(Stored, step))
        obstacle = step.update.why_not_reversible() or step.survey.why_not_reversible
        check_reversible(strategy, obstacle)
        # Without XLA a gradient's bits may differ between the passes. A TPU has no fast float64.
        unsuited = step.mode is Mode.PLAIN or step.survey.device == "TPU"
        exact = strategy == "reversible" or (strategy == "auto" and not (obstacle or unsuited))
        if strategy == "auto" and self.planner.stores_everything(budget):
            exact = False
        self.exact = reversible.Reversible(step) if exact else None
        self.in_floats = None if exact else self.planner.choose(strategy, budget, None)

    def stored_passes(self, plan: Plan, job: Job) -> Passes:
        return Passes(self.stored(plan.chunk), plan, job)

    def spare_passes(self, job: Job) -> Passes:
        """For when exact reversal fails."""
        return self.stored_passes(self.planner.fallback(self.budget), job)


class Run:
    """One call of the trainer.

    Attributes:
        strategy: What has run so far. Inside a graph, what was planned.
        bytes_kept: Between the passes.
    """

    def __init__(self, runner: Runner, job: Job, keep: bool) -> None:
        self._runner, self._job, self._keep = runner, job, keep
        self._known = {
            n: t for n, t in job.constants.tables.items() if not tf.is_symbolic_tensor(t)
        }
        self.strategy = ""
        self.bytes_kept: Tensor = None

    def differentiable(self) -> Outcome:
        """Trains, and gives the tape the way back."""
        job, step = self._job, self._runner.step
        tuned = {name: job.constants.tables[name] for name in step.tuned}
        sources = (job.weights, tuned, job.constants.named, job.watched)
        outcomes = []

        @tf.custom_gradient
        def train(*flat: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
            self._job = Job(detached(job.weights), detached(job.constants), job.window, job.watched)
            outcome = self._forward()
            outcomes.append(outcome)
            results = (outcome.weights, floats(outcome.moving))
            layout, diverged = tf.nest.map_structure(lambda _: 0, results), outcome.diverged_at >= 0

            def backward(*cotangents: Tensor) -> list[Tensor]:
                dense = detached([tf.convert_to_tensor(cotangent) for cotangent in cotangents])
                ends = tf.nest.pack_sequence_as(layout, dense)
                adjoint = tf.cond(
                    diverged, lambda: self._nothing(ends), lambda: self._backward(ends)
                )
                return tf.nest.flatten((adjoint.state[0][WEIGHT], *adjoint[1:]))

            return tf.nest.flatten(results), backward

        flat = train(*tf.nest.flatten(sources))
        outcome = outcomes.pop()
        weights, statistics = tf.nest.pack_sequence_as(
            (outcome.weights, floats(outcome.moving)), flat
        )
        return outcome._replace(weights=weights, moving={**outcome.moving, **statistics})

    @property
    def _exact(self) -> bool:
        return self._passes.plan.chunk is None

    def _forward(self) -> Outcome:
        outcome: Any
        self._passes, suits = self._planned()
        if not self._exact:
            outcome = self._passes.forward(self._keep)[0]
        elif tf.executing_eagerly():
            outcome, sound = self._passes.forward(self._keep) if suits else (None, False)
            if not sound:
                spare = self._fall_back("fixed point does not suit this run")
                outcome = spare.forward(self._keep)[0]
        else:
            outcome, sound = self._passes.forward(self._keep)
            self._sound = sound & suits
            spare = self._runner.spare_passes(self._job)
            outcome = tf.cond(self._sound, lambda: outcome, lambda: spare.forward(keep=False)[0])
        self.strategy, self.bytes_kept = self._passes.plan.strategy, outcome.bytes_kept
        spoiled = tf.where(outcome.diverged_at < 0, 1.0, np.nan)
        return outcome._replace(weights=outcome.weights * tf.cast(spoiled, outcome.weights.dtype))

    def _backward(self, ends: Nest) -> Adjoint:
        runner = self._runner
        if not self._exact:
            return self._passes.backward(*ends)[0]
        if tf.executing_eagerly():
            adjoint, arrived = self._passes.backward(*ends)
            if arrived:
                return adjoint
            spare = self._fall_back("the reversal did not arrive at its start")
            self.strategy, self.bytes_kept = spare.plan.strategy, spare.forward()[0].bytes_kept
            # The gradient's bits differ between the passes, and would do so again.
            runner.exact, runner.in_floats = None, spare.plan
            return spare.backward(*ends)[0]
        adjoint, arrived = tf.cond(
            self._sound,
            lambda: self._passes.backward(*ends),
            lambda: (self._nothing(ends), tf.constant(False)),
        )
        spare = self._runner.spare_passes(self._job)
        return tf.cond(arrived, lambda: adjoint, lambda: spare.backward(*ends)[0])

    def _planned(self) -> tuple[Passes, Tensor]:
        runner, job = self._runner, self._job
        if runner.exact is None:
            assert runner.in_floats
            return runner.stored_passes(runner.in_floats, job), True
        update, steps, tables = runner.step.update, runner.step.steps, job.constants.tables
        scales, suits = reversible.tabulate(update, job.weights, tables, steps)
        if tf.executing_eagerly():
            tape = scales.tape.numpy() if suits else None
        else:
            tape = likely_tape(update, steps, self._known)
        plan = runner.planner.choose(runner.strategy, runner.budget, tape)
        if plan.chunk is not None:
            return runner.stored_passes(plan, job), True
        if not tf.executing_eagerly():
            # The plan rests on a guess at the hyperparameters.
            ends = tf.gather(scales.tape, np.append(np.arange(0, steps, plan.leaf), steps))
            needs = (
                tf.reduce_max(ends[1:] - ends[:-1]) + (plan.slots + 1) * runner.planner.exact_state
            )
            suits &= needs <= (runner.budget or 4 * plan.needs)
        return Passes(runner.exact, plan, job, scales), suits

    def _fall_back(self, reason: str) -> Passes:
        logger.info("Recomputing from snapshots, since %s.", reason)
        self._passes = self._runner.spare_passes(self._job)
        return self._passes

    def _nothing(self, ends: Nest) -> Adjoint:
        return tf.nest.map_structure(
            lambda t: t * np.nan, seeded(self._runner.step, self._job, *ends)
        )


def detached(tensors: Nest) -> Nest:
    """The same values, hidden from every tape."""
    return tf.nest.map_structure(tf.stop_gradient, tensors)


def planner_for(update: Update, steps: int, longest: int) -> Planner:
    network = update.network
    frozen = {
        id(weight)
        for layer in network.model._flatten_layers()
        for weight in (layer._non_trainable_variables if not layer.trainable else [])
        + layer._trainable_variables
    }
    moving = [v.value for v in network.model.non_trainable_variables if id(v) not in frozen]
    extra = bytes_of(moving) + bytes_of([v for v in moving if v.dtype.is_integer]) + _BOOKKEEPING
    state = len(update.registers) * network.size * network.dtype.size + extra
    exact_state = sum(reversible.limbs_of(update).values()) * network.size * 8 + extra
    return Planner(steps, state, exact_state, longest)


def likely_tape(update: Update, steps: int, known: dict[str, Tensor]) -> np.ndarray:
    """The bytes that reversal keeps up to each step, with the optimizer's values where unknown."""
    with tf.init_scope():
        tables = {name: tf.constant([[0.9]]) for name in update.names}
        tables["weight_decay"] = tf.zeros([1, 1])
        unset = [
            n for n in update.names if n != "learning_rate" and not getattr(update.optimizer, n)
        ]
        tables.update(hyperparameters.defaults(update, [*known, *unset], steps), **known)
        weights: Any = tf.ones([update.network.size], update.network.dtype)
        return reversible.tabulate(update, weights, tables, steps)[0].tape.numpy()


def check_reversible(strategy: str, obstacle: str | None) -> None:
    if strategy == "reversible" and obstacle:
        raise ValueError(
            f"This run cannot be reversed, since {obstacle}. Received: strategy='reversible'. "
            "Use strategy='auto', which recomputes from snapshots."
        )
