"""All of a Keras optimizer's `apply` as a pure function of flat registers."""

from collections.abc import Collection, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_revopt.arithmetic import floating
from keras_revopt.arithmetic.sparse import inputs_of, moves_on
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, rule_of
from keras_revopt.unroll.network import Network
from keras_revopt.unroll.program import Tensor

Tensors = Mapping[str, Tensor]

CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
AVERAGE, ACCUMULATED = "ema average", "accumulated gradient"


def optimizer_of(model: Any) -> Any:
    """The model's optimizer, without loss scaling: the trainer never computes in 16 bits."""
    scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    return model.optimizer.inner_optimizer if scaled else model.optimizer


def hyperparameter_names(optimizer: Any) -> list[str]:
    """Every name that may be given for this optimizer."""
    clips = [name for name in CLIPS if getattr(optimizer, name)] or CLIPS
    own = rule_of(optimizer, with_momentum=True).hyperparameters
    average = ["ema_momentum"] if optimizer.use_ema else []
    return list(dict.fromkeys(["learning_rate", *own, "weight_decay", *clips, *average]))


class Update:
    """The optimizer's step, given the names of the hyperparameters that the caller sets.

    `settings` hold one row of each hyperparameter's table: `[1]` or `[variables]`.
    """

    def __init__(self, network: Network, given: Collection[str]) -> None:
        self.network = network
        self.optimizer = optimizer = optimizer_of(network.model)

        def in_use(name: str) -> bool:
            return name in given or bool(getattr(optimizer, name))

        self.rule = rule_of(optimizer, with_momentum="momentum" in given)
        if in_use("weight_decay"):
            self.rule = self.rule.with_weight_decay()
        clips = [name for name in CLIPS if in_use(name)]
        if len(clips) > 1:
            raise ValueError(f"Only one way of clipping may be set. Received: {clips}.")
        self.clip = clips[0] if clips else None
        self.accumulation = optimizer.gradient_accumulation_steps or 1
        self.names = [*self.rule.hyperparameters, *clips]
        self.registers = list(self.rule.registers)
        if optimizer.use_ema:
            self.names.append("ema_momentum")
            self.registers.append(AVERAGE)
        if self.accumulation > 1:
            self.registers.append(ACCUMULATED)
        # `fit` ends by moving the weights to their average.
        self.result = AVERAGE if optimizer.use_ema else WEIGHT
        self.decays = [not optimizer._is_excluded_from_weight_decay(v) for v in network.trainable]

    def why_not_reversible(self) -> str | None:
        if not self.rule.invertible:
            return "its rule overwrites a slot, as AMSGrad's maximum does"
        if not self.rule.explicit:
            return "its weights move by the gradient itself, not through a momentum alone"
        if self.registers != list(self.rule.registers):
            return "it averages weights or accumulates gradients"
        if any(variable.constraint is not None for variable in self.network.trainable):
            return "a constraint on a variable destroys information"
        return None

    def masked(self, settings: Tensors) -> dict[str, Tensor]:
        """Rows or whole tables, with no decay for the variables that are excluded from it."""
        if "weight_decay" not in settings or all(self.decays):
            return dict(settings)
        decay = settings["weight_decay"]
        return {**settings, "weight_decay": decay * tf.constant(self.decays, decay.dtype)}

    def values(self, settings: Tensors, step: Tensor) -> dict[str, Tensor]:
        """What the rule's formulas read, beside the registers and the gradient."""
        values = {name: self.network.spread(row) for name, row in self.masked(settings).items()}
        return {**values, STEP: tf.cast(step // self.accumulation + 1, self.network.dtype)}

    def inputs(self, gradients: list[Any], settings: Tensors, step: Tensor) -> dict[str, Tensor]:
        """The flat gradient as the rule reads it: clipped, and with any sparse terms."""
        network = self.network
        # Keras leaves alone a variable that has no gradient.
        self.decays = [d and g is not None for d, g in zip(self.decays, gradients, strict=True)]
        gradients = [
            tf.zeros(variable.shape, variable.dtype) if gradient is None else gradient
            for variable, gradient in zip(network.trainable, gradients, strict=True)
        ]
        if self.accumulation > 1:
            return {GRADIENT: network.join([tf.convert_to_tensor(g) for g in gradients])}
        gradients = self._clipped(gradients, settings)
        if not any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
            return {GRADIENT: network.join(gradients)}
        columns = {name: self._columns(row) for name, row in settings.items()}
        count = tf.cast(step + 1, network.dtype)
        scalars = [
            {STEP: count, **{name: column[index] for name, column in columns.items()}}
            for index in range(len(gradients))
        ]
        each = [
            inputs_of(gradient, variable, self.rule, own)
            for gradient, variable, own in zip(gradients, network.trainable, scalars, strict=True)
        ]
        sparse = max(each, key=len)
        moves = zip(moves_on(self.rule, sparse), self.rule.moves, strict=True)
        replaced = [move for term, move in moves if term is not move]
        flat = {GRADIENT: network.join([inputs[GRADIENT] for inputs in each])}
        for name, move in zip(list(sparse)[1:], replaced, strict=True):
            pairs = zip(each, scalars, strict=True)
            flat[name] = network.join(
                [i[name] if name in i else move({**s, **i}) for i, s in pairs]
            )
        return flat

    def apply(
        self, registers: Tensors, inputs: Tensors, settings: Tensors, step: Tensor
    ) -> dict[str, Tensor]:
        """The registers after step number `step`, counted from zero."""
        network, values = self.network, self.values(settings, step)
        if self.accumulation > 1:
            total = registers[ACCUMULATED] + inputs[GRADIENT]
            mean = self._clipped(network.split(total / self.accumulation), settings)
            inputs = {GRADIENT: network.join(mean)}
        moved = floating.apply(moves_on(self.rule, inputs), {**values, **registers, **inputs})
        after = {name: moved[name] for name in self.registers}
        if self.accumulation > 1:
            due = tf.equal((step + 1) % self.accumulation, 0)
            after = {name: tf.where(due, after[name], registers[name]) for name in after}
            after[ACCUMULATED] = tf.where(due, tf.zeros_like(total), total)
        if AVERAGE in after:
            updates = step // self.accumulation
            kept = values["ema_momentum"] * tf.cast(updates > 0, network.dtype)
            after[AVERAGE] = kept * after[AVERAGE] + (1 - kept) * after[WEIGHT]
            if frequency := self.optimizer.ema_overwrite_frequency:
                due = tf.equal((updates + 1) % frequency, 0)
                after[WEIGHT] = tf.where(due, after[AVERAGE], after[WEIGHT])
        if any(variable.constraint is not None for variable in network.trainable):
            pairs = zip(network.trainable, network.split(after[WEIGHT]), strict=True)
            constrained = [w if v.constraint is None else v.constraint(w) for v, w in pairs]
            after[WEIGHT] = network.join(constrained)
        return after

    def _columns(self, row: Tensor) -> list[Tensor]:
        values = tf.unstack(row)
        return values * (len(self.network.trainable) // len(values))

    def _clipped(self, gradients: list[Any], settings: Tensors) -> list[Any]:
        if self.clip is None:
            return gradients
        limits = self._columns(settings[self.clip])
        limits = [tf.cast(limit, g.dtype) for limit, g in zip(limits, gradients, strict=True)]
        if self.clip == "clipvalue":
            return [
                tf.clip_by_value(g, -top, top) for g, top in zip(gradients, limits, strict=True)
            ]
        # Like Keras, this takes the norm of a sparse gradient slice by slice.
        squares = [tf.reduce_sum(tf.square(getattr(g, "values", g))) for g in gradients]
        if self.clip == "global_clipnorm":
            squares = [tf.add_n(squares)] * len(squares)
            gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        return [
            tf.scalar_mul(limit * tf.math.rsqrt(tf.maximum(square, limit**2)), gradient)
            for gradient, square, limit in zip(gradients, squares, limits, strict=True)
        ]
