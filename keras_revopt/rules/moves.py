"""The vocabulary of update rules: registers, and the moves that change them.

A formula names what it reads by its arguments: `weight`, `gradient`, a slot, `step` (1 on the
first update), or a hyperparameter, which is the optimizer's attribute of that name.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

WEIGHT = "weight"
GRADIENT = "gradient"
STEP = "step"

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Move:
    """A change to one register: the weight or a slot."""

    register: str
    formula: Callable[..., Any]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.formula).parameters)

    def __call__(self, values: Values) -> Any:
        return self.formula(**{name: values[name] for name in self.reads})


class Add(Move):
    """`register += formula(...)`, where the formula does not read that register."""


class Scale(Move):
    """`register *= formula(...)`, where the formula reads only hyperparameters and the step."""

    def factor(self, values: Values) -> Any:
        return self(values)


class Shrink(Scale):
    """`register -= formula(...) * register`: a `Scale` whose factor is too near 1 for float32."""

    def factor(self, values: Values) -> Any:
        return 1 - self(values)


class Overwrite(Move):
    """`register = formula(...)`. It destroys information, so the rule has no inverse."""


@dataclass(frozen=True)
class Slot:
    """A register that the optimizer keeps beside each weight, starting at zero.

    Args:
        name: What formulas call it.
        quantum: For fixed point, the smallest difference that matters, as a function of
            `epsilon`. `None` suits a slot in the weight's own units, such as a velocity.
        wide: Hold 97 bits instead of 53. A mean of squares needs the range.
    """

    name: str
    quantum: Callable[[Any], Any] | None = None
    wide: bool = False


@dataclass(frozen=True)
class Rule:
    """One optimizer step for one weight tensor: moves on the slots, then on the weight.

    Example:
        >>> heavy_ball = Rule([Slot("velocity")], [
        ...     Scale("velocity", lambda momentum: momentum),
        ...     Add("velocity", lambda gradient, learning_rate: -learning_rate * gradient),
        ...     Add("weight", lambda velocity: velocity),
        ... ])
    """

    slots: Sequence[Slot]
    moves: Sequence[Move]

    def __post_init__(self) -> None:
        tensors = {GRADIENT, *self.registers}
        for move in self.moves:
            if move.register not in self.registers:
                raise ValueError(
                    f"A move must change one of {self.registers}. Received: {move.register!r}. "
                    "Declare it as a Slot."
                )
            if isinstance(move, Scale) and tensors.intersection(move.reads):
                raise ValueError(
                    "A Scale may read only hyperparameters and the step. Received: a Scale of "
                    f"{move.register!r} that reads {move.reads}. Use Overwrite instead."
                )
            if isinstance(move, Add) and move.register in move.reads:
                raise ValueError(
                    "An Add may not read its own register. Received: an Add that reads "
                    f"{move.register!r}. Split it into a Scale and an Add, or use Overwrite."
                )
        if not self.weight_moves or list(self.moves) != [*self.slot_moves, *self.weight_moves]:
            raise ValueError(
                "A rule must move its slots first and the weight last. Received moves on: "
                f"{[move.register for move in self.moves]}."
            )
        scaled = [move.register for move in self.moves if isinstance(move, Scale)]
        if len(scaled) > len(set(scaled)):
            raise ValueError(
                f"A rule may scale each register once. Received Scales of: {scaled}. "
                "Multiply the factors together."
            )

    @property
    def registers(self) -> tuple[str, ...]:
        return (WEIGHT, *(slot.name for slot in self.slots))

    @property
    def slot_moves(self) -> list[Move]:
        return [move for move in self.moves if move.register != WEIGHT]

    @property
    def weight_moves(self) -> list[Move]:
        return [move for move in self.moves if move.register == WEIGHT]

    @property
    def scales(self) -> dict[str, Scale]:
        """The `Scale` of each register that has one."""
        return {move.register: move for move in self.moves if isinstance(move, Scale)}

    @property
    def hyperparameters(self) -> tuple[str, ...]:
        others = {GRADIENT, STEP, *self.registers}
        names = (name for move in self.moves for name in move.reads if name not in others)
        return tuple(dict.fromkeys(names))

    @property
    def invertible(self) -> bool:
        """Whether no move destroys information outright."""
        return not any(isinstance(move, Overwrite) for move in self.moves)

    @property
    def explicit(self) -> bool:
        """Whether the weight can be moved back before the gradient is known."""
        return self.invertible and not any(GRADIENT in move.reads for move in self.weight_moves)

    def with_weight_decay(self) -> "Rule":
        """This rule with Keras's decoupled weight decay ahead of the weight's own move."""
        decay = Shrink(WEIGHT, lambda learning_rate, weight_decay: learning_rate * weight_decay)
        return Rule(self.slots, [*self.slot_moves, decay, *self.weight_moves])
