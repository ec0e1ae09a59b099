"""The Keras optimizer that runs a rule, and keeps what undoing it takes."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from keras_revopt.arithmetic import floating
from keras_revopt.arithmetic.sparse import inputs_of, moves_on
from keras_revopt.optimizers import undo
from keras_revopt.optimizers.exact import AVERAGE, AVERAGE_LEDGER
from keras_revopt.optimizers.journal import Journal, as_dtype
from keras_revopt.optimizers.ledger import Ledger, ledger_of
from keras_revopt.optimizers.record import Account, Contents, Record, check_memory, open_account
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, Add, Rule


class RuleOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer whose step is its `rule`, and which can undo it.

    A subclass sets `rule`, and holds each hyperparameter that the formulas read as an attribute.

    Args:
        history: How many of the latest updates undo bit for bit. With `None`, `inverse` works in
            floating point, for as many steps as stay accurate.
        *args, **kwargs: Those of `keras.optimizers.Optimizer`.

    Example:
        >>> class HeavyBall(RuleOptimizer):
        ...     rule = Rule([Slot("velocity")], [
        ...         Scale("velocity", lambda friction: 1 - friction),
        ...         Add("velocity", lambda gradient: gradient),
        ...         Add("weight", lambda velocity, learning_rate: -learning_rate * velocity),
        ...     ])
        ...
        ...     def __init__(self, learning_rate=0.01, friction=0.1, **kwargs):
        ...         super().__init__(learning_rate, **kwargs)
        ...         self.friction = friction
    """

    def __init__(self, *args: Any, history: int | None = None, **kwargs: Any) -> None:
        whole = isinstance(history, numbers.Integral) and not isinstance(history, bool)
        if history is not None and not (whole and history >= 1):
            raise ValueError(
                "Argument `history` must be a positive integer, the number of steps to keep, or "
                f"None. Received: history={history!r}"
            )
        super().__init__(*args, **kwargs)
        self.history = None if history is None else int(history)
        self._kept = Contents()
        self._way_back = undo.WayBack()

    @property
    def rule(self) -> Rule:
        """One step for one weight tensor, without weight decay."""
        raise NotImplementedError(
            f"A RuleOptimizer must set `rule` to a keras_revopt.rules.Rule; "
            f"{type(self).__name__} does not."
        )

    def inverse(
        self,
        gradient_fn: Callable[[], Any] | Sequence[Callable[[], Any]],
        variables: Sequence[Any] | None = None,
    ) -> None:
        """Undoes the last `apply`: the weights, the slots, `iterations` and the learning rate.

        Args:
            gradient_fn: Takes no arguments and returns what `apply` was given, computed at the
                variables' current values. It is called after the weights have moved back, and
                may be called several times. With gradient accumulation, pass a list: one function
                for each `apply` since the accumulators were last empty. All of those are undone.
            variables: As in `apply`.

        Raises:
            IrreversibleError: If the step cannot be undone accurately. Nothing has changed then.
        """
        undo.inverse(self, gradient_fn, variables)

    def undoable_steps(self) -> int:
        """How many updates the `history` holds now. Without one, zero."""
        return undo.undoable_steps(self)

    def history_bytes(self) -> dict[str, int]:
        """The memory that going back takes, by part: "stack", "kept", "log" and "registers"."""
        sizes = dict.fromkeys(["stack", "kept", "log", "registers"], 0)
        for name, variable in self._kept.variables.items():
            part = name.rsplit("_", 1)[-1]
            part = "log" if part in ("head", "journal") else part
            size = variable.shape.num_elements() * variable.dtype.size
            sizes[part if part in sizes else "registers"] += size
        return sizes

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self.rule.hyperparameters}
        return {**own, **super().get_config(), "history": self.history}

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(variables)
        self._check_rule()
        slots = self._build_slots(variables)
        self._kept.registers = [
            {WEIGHT: _native(variable), **{name: _native(s[i]) for name, s in slots.items()}}
            for i, variable in enumerate(variables)
        ]
        names = dict.fromkeys(["learning_rate", *self.rule.hyperparameters, "weight_decay"])
        strategy = self._distribution_strategy
        with tf.init_scope(), nullcontext() if tf.distribute.has_strategy() else strategy.scope():
            self._kept.journal = Journal(list(names), len(variables), self.history)
            try:
                if self.history:
                    self._open_accounts(variables, self.history)
            except ValueError:
                self.built = False
                raise
            self.record = Record(self._kept, self.history)

    def _build_slots(self, variables: list[Any]) -> Mapping[str, Sequence[Any]]:
        """Builds the Keras optimizer, and returns each slot's variables."""
        keras.optimizers.Optimizer.build(self, variables)
        return {s.name: self.add_optimizer_variables(variables, s.name) for s in self.rule.slots}

    def _check_rule(self) -> None:
        missing = [name for name in self.rule.hyperparameters if not hasattr(self, name)]
        if missing:
            raise ValueError(
                "Each hyperparameter that a rule reads must be an attribute of the optimizer. "
                f"{type(self).__name__} lacks: {missing}. Set them in `__init__`."
            )
        if self.history and not self.rule.invertible:
            raise ValueError(
                f"`history` needs a rule with an inverse. {undo.why_no_inverse(self)} Received: "
                f"history={self.history}. Remove one or the other."
            )

    def _open_accounts(self, variables: list[Any], history: int) -> None:
        kept, rule = self._kept, self.rule
        scalars = {n: float(v) for n, v in self._scalars(self.learning_rate).items()}
        plans: list[tuple[dict[int, Account], int, Ledger, Any, Any]] = []
        for index, variable in enumerate(variables):
            if self._overwrite_variable_with_gradient(variable) or 0 in tuple(variable.shape):
                continue
            ledger = ledger_of(
                tuple(rule.slots), tuple(rule.moves), self._decays(index), kept.journal.names
            )
            layout = ledger.layout(variable, history, scalars)
            plans.append((kept.accounts, index, ledger, kept.registers[index], layout))
            if self.use_ema:
                steps = history * (self.gradient_accumulation_steps or 1)
                layout = AVERAGE_LEDGER.layout(variable, steps, {AVERAGE: self.ema_momentum})
                visible = {WEIGHT: self._model_variables_moving_average[index].value}
                plans.append((kept.averages, index, AVERAGE_LEDGER, visible, layout))
        check_memory([plan[-1] for plan in plans], history)
        for accounts, index, ledger, visible, layout in plans:
            with self._distribution_strategy.extended.colocate_vars_with(visible[WEIGHT]):
                accounts[index] = open_account(ledger, visible, layout)

    def _decays(self, index: int) -> bool:
        return bool(self.weight_decay is not None and self._use_weight_decay(self._weights(index)))

    def _weights(self, index: int) -> Any:
        return self._trainable_variables[index]

    def _rule_for(self, index: int) -> Rule:
        return self.rule.with_weight_decay() if self._decays(index) else self.rule

    def _scalars(self, learning_rate: Any, dtype: Any = None) -> dict[str, Any]:
        """The step and the hyperparameters of the coming update."""
        names = (name for name in self.rule.hyperparameters if name != "learning_rate")
        scalars = {name: getattr(self, name) for name in names}
        scalars["learning_rate"] = learning_rate
        scalars["weight_decay"] = 0.0 if self.weight_decay is None else self.weight_decay
        scalars[STEP] = self.iterations + 1
        if dtype is None:
            return scalars
        return {name: as_dtype(value, dtype, name == STEP) for name, value in scalars.items()}

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        variable = _native(variable)
        rule, scalars = self._rule_for(index), self._scalars(learning_rate, variable.dtype)
        visible = _beside(variable, self._kept.registers[index])
        inputs = inputs_of(gradient, variable, rule, scalars)
        if index in self._kept.accounts:
            ledger, book, _ = self._kept.accounts[index]
            packed = self._kept.journal.pack(self._scalars(learning_rate))
            ledger.forward(_beside(variable, book), visible, inputs, packed)
            return
        *moves, last = moves_on(rule, inputs)
        before = {name: tf.convert_to_tensor(register) for name, register in visible.items()}
        after = floating.apply(moves, {**scalars, **inputs, **before})
        if isinstance(last, Add) and after[WEIGHT] is before[WEIGHT]:
            # In place, which saves a buffer and a pass over it.
            variable.assign_add(last(after))
        else:
            variable.assign(floating.apply([last], after)[WEIGHT])
        for slot in rule.slots:
            visible[slot.name].assign(after[slot.name])

    # What follows are the places where Keras's `apply` changes state outside `update_step`.

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        super().apply(grads, trainable_variables)
        if tf.inside_function():
            self._kept.seeds.watch_trace()

    def _apply_weight_decay(self, variables: Any) -> None:
        """Weight decay is a move of the rule."""

    def _distributed_tf_update_step(
        self, distribution: Any, grads_and_vars: Any, learning_rate: Any
    ) -> None:
        moved = [self._get_variable_index(variable) for _, variable in grads_and_vars]
        gradients = [gradient for gradient, _ in grads_and_vars]
        if self._way_back.replaying:
            rate = distribution.experimental_local_results(_native(learning_rate))[0]
            for index, gradient in zip(moved, gradients, strict=True):
                weight = self._weights(index)
                gradient = distribution.experimental_local_results(gradient)[0]
                scalars = self._scalars(rate, weight.dtype)
                self._way_back.catch(index, inputs_of(gradient, weight, self.rule, scalars))
            return

        def write(rows: Any, gradients: Any, rate: Any) -> None:
            update = tf.convert_to_tensor(self.iterations)
            self._kept.journal.write(rows, update, self._scalars(rate), moved, gradients)

        rows = self._kept.journal.rows
        distribution.extended.update(rows, write, args=(gradients, learning_rate), group=False)
        super()._distributed_tf_update_step(distribution, grads_and_vars, learning_rate)

    def _update_model_variables_moving_average(self, trainable_variables: Any) -> None:
        if self._way_back.replaying:
            return
        if not self.history:
            super()._update_model_variables_moving_average(trainable_variables)
            return

        def follow(average: Any, weight: Any, index: int) -> None:
            started = tf.cast(tf.not_equal(self.iterations, 0), tf.float64)
            book = _beside(average, self._kept.averages[index].book)
            inputs = {GRADIENT: tf.convert_to_tensor(weight)}
            momentum = started * self.ema_momentum
            AVERAGE_LEDGER.forward(book, {WEIGHT: average}, inputs, momentum[None])

        def follow_all(distribution: Any) -> None:
            for index, account in self._kept.averages.items():
                arguments = (self._kept.registers[index][WEIGHT], index)
                distribution.extended.update(
                    account.visible[WEIGHT], follow, arguments, None, False
                )

        tf.__internal__.distribute.interim.maybe_merge_call(follow_all, self._distribution_strategy)

    def _backend_maybe_overwrite_model_variables(self, trainable_variables: Any) -> None:
        if not self._way_back.replaying:
            super()._backend_maybe_overwrite_model_variables(trainable_variables)


def _native(variable: Any) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _beside(variable: Any, others: Mapping[str, Any]) -> dict[str, Any]:
    """Of each mirrored variable in `others`, the copy on the device of `variable`."""
    return {
        name: next(copy for copy in other.values if copy.device == variable.device)
        if isinstance(other, tf.distribute.DistributedValues)
        else other
        for name, other in others.items()
    }
