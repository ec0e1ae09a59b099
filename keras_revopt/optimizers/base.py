"""The Keras optimizer that runs a rule, and keeps what undoing it takes."""

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from keras_revopt.arithmetic import floating
from keras_revopt.arithmetic.sparse import Inputs, inputs_of, moves_on, terms_of
from keras_revopt.optimizers import scaling, undo
from keras_revopt.optimizers.account import (
    AVERAGE,
    AVERAGE_LEDGER,
    Account,
    beside,
    check_elementwise,
    check_memory,
)
from keras_revopt.optimizers.journal import Journal, as_dtype
from keras_revopt.optimizers.ledger import Ledger, ledger_of
from keras_revopt.optimizers.record import Contents, Record, Shapes
from keras_revopt.optimizers.sheets import Sheet, sheets_of
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, Add, Rule, Values

# Keras leaves XLA off on a CPU. From this size on, one fused pass repays its compiling.
_WORTH_FUSING = 2**17
_across_replicas = tf.__internal__.distribute.interim.maybe_merge_call
_Schedule = keras.optimizers.schedules.LearningRateSchedule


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

    built: bool
    _history: int | None

    def __init__(self, *args: Any, history: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.history = history
        self._kept = Contents()
        self._way_back = undo.WayBack()
        self._from_config = False
        # The history's size must not depend on whether a checkpoint's rate arrives before `build`.
        is_number = isinstance(self._learning_rate, keras.Variable)
        with tf.init_scope():
            self._first_rate = _number(self._learning_rate) if is_number else None

    @property
    def history(self) -> int | None:
        """How many of the latest updates undo bit for bit. It is fixed once built."""
        return self._history

    @history.setter
    def history(self, history: int | None) -> None:
        whole = isinstance(history, numbers.Integral) and not isinstance(history, bool)
        if history is not None and not (whole and history >= 1):
            raise ValueError(
                "Argument `history` must be a positive integer, the number of steps to keep, or "
                f"None. Received: history={history!r}"
            )
        if self.built and history != self._history:
            raise ValueError(
                f"`history` is fixed once the optimizer is built. Received: history={history!r}, "
                f"in place of {self._history}. Make a new optimizer."
            )
        self._history = None if history is None else int(history)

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
            part = "log" if part in ("head", "journal", "scalings") else part
            size = variable.shape.num_elements() * variable.dtype.size
            sizes[part if part in sizes else "registers"] += size
        return sizes

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self.rule.hyperparameters}
        return {**own, **super().get_config(), "history": self.history}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        optimizer = super().from_config(config, custom_objects)
        optimizer._from_config = True
        return optimizer

    def build(self, variables: Sequence[Any]) -> None:
        self._kept.scaler = scaling.wrapper_building(self) or self._kept.scaler
        if self.built:
            return
        variables = list(variables)
        self._check_rule()
        slots = self._build_slots(variables)
        self._kept.registers = [
            {WEIGHT: _native(variable), **{name: _native(s[i]) for name, s in slots.items()}}
            for i, variable in enumerate(variables)
        ]
        self._kept.decays = [bool(self._use_weight_decay(variable)) for variable in variables]
        self._kept.adopt = self._adopt
        with self._making_variables():
            try:
                self._open_accounts({})
            except ValueError:
                self.built = False
                raise
            sizes = [math.prod(variable.shape) for variable in variables]
            cycle = self.gradient_accumulation_steps or 1
            self._kept.journal = Journal(self._names(), sizes, self.history, cycle)
            self.record = Record(self._kept, self.history)

    def _names(self) -> list[str]:
        return list(dict.fromkeys(["learning_rate", *self.rule.hyperparameters, "weight_decay"]))

    @contextmanager
    def _making_variables(self) -> Iterator[None]:
        strategy = self._distribution_strategy
        with tf.init_scope(), nullcontext() if tf.distribute.has_strategy() else strategy.scope():
            yield

    def _adopt(self, decays: list[bool], shapes: Shapes) -> None:
        """Takes what a config does not hold: exclusions from weight decay, and the stacks' size."""
        kept, keys = self._kept, list(map(self._var_key, self._trainable_variables))
        is_free = self._from_config and not hasattr(self, "_exclude_from_weight_decay")
        changed = is_free and len(decays) == len(keys) and decays != kept.decays
        if changed:
            kept.decays, pairs = decays, dict(zip(keys, decays, strict=True))
            self._weight_decay_by_var_key.update(pairs)
            self._exclude_from_weight_decay = {key for key in keys if not pairs[key]}
        if changed or any(shapes.get(n, v.shape) != v.shape for n, v in kept.variables.items()):
            with self._making_variables():
                self._open_accounts(shapes)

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
        if self.history and not type(self).update_step.__module__.startswith(__package__):
            raise ValueError(
                "With `history`, a step must be the optimizer's `rule` and nothing else. Received: "
                f"{type(self).__name__}, which overrides `update_step`. Change the rule instead."
            )

    def _open_accounts(self, saved: Shapes) -> None:
        if not self.history:
            return
        kept, rule, names = self._kept, self.rule, (STEP, *self._names())
        kept.accounts, kept.averages = [], []
        scalars = {n: _number(v) for n, v in self._scalars(self._largest_rate()).items()}
        check_elementwise(rule, scalars)
        members = {
            index: variable
            for index, variable in enumerate(self._trainable_variables)
            if math.prod(variable.shape) and not self._overwrite_variable_with_gradient(variable)
        }
        plans: list[tuple[list[Account], Ledger, Sheet, Any, Any]] = []
        # Whatever `weight_decay` is now: a decay of zero costs nothing, and it may be set later.
        for sheet in sheets_of(members, kept.decays):
            decayed = kept.decays[next(iter(sheet.shapes))]
            ledger = ledger_of(tuple(rule.slots), tuple(rule.moves), decayed, names)
            layout = ledger.layout(sheet, self.history, scalars)
            plans.append((kept.accounts, ledger, sheet, dict(enumerate(kept.registers)), layout))
            if self.use_ema:
                steps = self.history * (self.gradient_accumulation_steps or 1)
                layout = AVERAGE_LEDGER.layout(sheet, steps, {AVERAGE: self.ema_momentum})
                averages = self._model_variables_moving_average
                visible = {index: {WEIGHT: averages[index].value} for index in sheet.shapes}
                plans.append((kept.averages, AVERAGE_LEDGER, sheet, visible, layout))
        check_memory([plan[-1] for plan in plans], self.history)
        for accounts, ledger, sheet, visible, layout in plans:
            kind = "weight" if accounts is kept.accounts else "average"
            stack = saved.get(f"{kind}_{len(accounts)}_stack", ())
            if stack[1:] == sheet.shape:
                layout["stack"] = stack, tf.int8
            first = visible[next(iter(sheet.shapes))][WEIGHT]
            with self._distribution_strategy.extended.colocate_vars_with(first):
                accounts.append(Account(ledger, sheet, visible, layout))

    def _largest_rate(self) -> float:
        """Weight decay follows the rate, and a schedule may start far below its peak."""
        schedule = self._learning_rate
        if not isinstance(schedule, _Schedule):
            return _number(self.learning_rate) if self._first_rate is None else self._first_rate
        steps = [0, *(2**power for power in range(21) if self.weight_decay)]
        return max(_number(schedule(tf.constant(step, tf.int64))) for step in steps)

    def _updates(self) -> int:
        return int(_number(self.iterations))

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

    def _shared_scalars(self, learning_rate: Any, dtype: Any) -> dict[str, Any]:
        """`_scalars`, once for all the variables of an update, so their formulas share work."""
        shared = {} if self._kept.scalars is None else self._kept.scalars
        if dtype not in shared:
            shared[dtype] = self._scalars(learning_rate, dtype)
        return shared[dtype]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        variable = _native(variable)
        rule, scalars = self._rule_for(index), self._shared_scalars(learning_rate, variable.dtype)
        visible = {name: beside(variable, v) for name, v in self._kept.registers[index].items()}
        inputs = inputs_of(gradient, variable, rule, scalars)
        move = functools.partial(_move, rule)
        on_cpu = tf.DeviceSpec.from_string(variable.device).device_type == "CPU"
        if on_cpu and math.prod(variable.shape) >= _WORTH_FUSING and tf.inside_function():
            fused = tf.function(move, jit_compile=True, autograph=False)
            move = self._kept.fused.setdefault((id(self.rule), self._decays(index)), fused)
        move(visible, inputs, scalars)

    # What follows are the places where Keras's `apply` changes state outside `update_step`.

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        def note_scaling(distribution: Any) -> None:
            def note(ring: Any) -> None:
                scaling.note(ring, tf.convert_to_tensor(self._iterations), self._kept.scaler)

            distribution.extended.update(self._kept.journal.scalings, note, group=False)

        if self._kept.scaler and not self._way_back.replaying:
            _across_replicas(note_scaling, self._distribution_strategy)
        super().apply(grads, trainable_variables)
        if tf.inside_function():
            self._kept.traced = True
            self._kept.seeds.watch_trace()

    def _apply_weight_decay(self, variables: Any) -> None:
        """Weight decay is a move of the rule."""

    def _distributed_tf_update_step(
        self, distribution: Any, grads_and_vars: Any, learning_rate: Any
    ) -> None:
        gradients = {self._get_variable_index(v): gradient for gradient, v in grads_and_vars}
        if self._way_back.replaying:
            first = lambda value: distribution.experimental_local_results(value)[0]  # noqa: E731
            self._hand_over(first(gradients), first(_native(learning_rate)))
            return
        journal = self._kept.journal

        def record(rows: Any, gradients: Mapping[int, Any], rate: Any) -> None:
            named = self._scalars(rate)
            scalars = journal.pack(named)
            journal.write(rows, named[STEP], scalars, gradients)
            for account in self._kept.accounts:
                if moved := account.moved_among(gradients):
                    inputs = self._packed_inputs(account.sheet, gradients, rate)
                    account.step(rows, inputs, scalars, moved)

        distribution.extended.update(journal.rows, record, (gradients, learning_rate), group=False)
        if self.history:
            return
        self._kept.scalars = {} if distribution.num_replicas_in_sync == 1 else None
        try:
            super()._distributed_tf_update_step(distribution, grads_and_vars, learning_rate)
        finally:
            self._kept.scalars = None

    def _hand_over(self, gradients: Mapping[int, Any], rate: Any) -> None:
        """What a replayed update would be given: by sheet with a history, else by variable."""
        for number, account in enumerate(self._kept.accounts):
            if account.moved_among(gradients):
                self._way_back.catch(number, self._packed_inputs(account.sheet, gradients, rate))
        for index in [] if self.history else gradients:
            weight = self._weights(index)
            scalars = self._scalars(rate, weight.dtype)
            self._way_back.catch(index, inputs_of(gradients[index], weight, self.rule, scalars))

    def _packed_inputs(self, sheet: Sheet, gradients: Mapping[int, Any], rate: Any) -> Inputs:
        moved = [index for index in sheet.shapes if index in gradients]
        sparse = any(isinstance(gradients[index], tf.IndexedSlices) for index in moved)
        scalars = self._scalars(rate, sheet.dtype) if sparse else {}
        packed: dict[str, dict[int, tf.Tensor]] = {}
        for index in moved:
            inputs = inputs_of(gradients[index], self._weights(index), self.rule, scalars)
            if sparse and len(inputs) == 1:
                inputs = {**inputs, **terms_of(inputs[GRADIENT], self.rule, scalars)}
            for name, tensor in inputs.items():
                packed.setdefault(name, {})[index] = tensor
        return {name: sheet.pack(tensors) for name, tensors in packed.items()}

    def _update_model_variables_moving_average(self, trainable_variables: Any) -> None:
        if self._way_back.replaying:
            return
        if not self.history:
            super()._update_model_variables_moving_average(trainable_variables)
            return

        def follow(head: Any, average: Account, followed: Account) -> None:
            momentum = tf.cast(tf.not_equal(self.iterations, 0), tf.float64) * self.ema_momentum
            inputs = {GRADIENT: average.sheet.pack(followed.visible[WEIGHT])}
            average.step(head, inputs, momentum[None], average.sheet.shapes)

        def follow_all(distribution: Any) -> None:
            for average, followed in zip(self._kept.averages, self._kept.accounts, strict=True):
                step = functools.partial(follow, average=average, followed=followed)
                distribution.extended.update(average.book["head"], step, group=False)

        _across_replicas(follow_all, self._distribution_strategy)

    def _backend_maybe_overwrite_model_variables(self, trainable_variables: Any) -> None:
        if not self._way_back.replaying:
            super()._backend_maybe_overwrite_model_variables(trainable_variables)


def _move(rule: Rule, visible: Mapping[str, Any], inputs: Inputs, scalars: Values) -> None:
    """Takes a floating-point step, in place on one weight and its slots."""
    *moves, last = moves_on(rule, inputs)
    before = {name: tf.convert_to_tensor(register) for name, register in visible.items()}
    after = floating.apply(moves, {**scalars, **inputs, **before})
    if isinstance(last, Add) and after[WEIGHT] is before[WEIGHT]:
        # In place, which saves a buffer and a pass over it.
        visible[WEIGHT].assign_add(last(after))
    else:
        visible[WEIGHT].assign(floating.apply([last], after)[WEIGHT])
    for slot in rule.slots:
        visible[slot.name].assign(after[slot.name])


def _number(value: Any) -> float:
    # `float` alone fails on a mirrored variable.
    return float(value.numpy() if hasattr(value, "numpy") else value)


def _native(variable: Any) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable
