"""An optimizer's exact history: an account for each sheet of its variables."""

import functools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic.sparse import Inputs
from keras_revopt.optimizers.book import Book
from keras_revopt.optimizers.ledger import Layout, Ledger, Step
from keras_revopt.optimizers.sheets import Sheet
from keras_revopt.rules import GRADIENT, STEP, WEIGHT, Add, Move, Rule, Scale, Values

# The weights' moving average is one more rule, whose "gradient" is the weight that it follows.
AVERAGE = "ema_momentum"
AVERAGE_RULE = Rule(
    [],
    [
        Scale(WEIGHT, lambda ema_momentum: ema_momentum),
        Add(WEIGHT, lambda gradient, ema_momentum: (1 - ema_momentum) * gradient),
    ],
)
AVERAGE_LEDGER = Ledger(AVERAGE_RULE, [AVERAGE], keep_weight=False)


class Account:
    """Joins a sheet's visible variables, its hidden ones, and the programs that move both.

    Args:
        ledger: The programs.
        sheet: The layout of the members.
        visible: Each member's variables by register, by the member's index.
        layout: Of the hidden variables, which this creates.
    """

    def __init__(
        self, ledger: Ledger, sheet: Sheet, visible: Mapping[int, Book], layout: Layout
    ) -> None:
        self.ledger, self.sheet = ledger, sheet
        self.visible = {
            name: {index: visible[index][name] for index in sheet.shapes}
            for name in ledger.rule.registers
        }
        self.book = {
            name: tf.Variable(
                functools.partial(tf.zeros, shape, dtype), trainable=False, name=name, dtype=dtype
            )
            for name, (shape, dtype) in layout.items()
        }

    def moved_among(self, indices: Collection[int]) -> tuple[int, ...]:
        return tuple(index for index in self.sheet.shapes if index in indices)

    def read(self) -> dict[str, tf.Tensor]:
        """The visible state, packed."""
        return {name: self.sheet.pack(variables) for name, variables in self.visible.items()}

    def write(self, packed: Book, moved: Collection[int]) -> None:
        for name, tensor in packed.items():
            for index, value in self.sheet.unpack(tensor).items():
                if index in moved:
                    self.visible[name][index].assign(value)

    def step(
        self, local: tf.Variable, inputs: Inputs, scalars: tf.Tensor, moved: Collection[int]
    ) -> None:
        """Takes a step on the device of `local`, which is one copy of a mirrored variable."""
        book = {name: beside(local, variable) for name, variable in self.book.items()}
        step = Step(inputs, scalars, self.sheet.members(moved))
        if not self.sheet.whole:
            self.write(self.ledger.forward(book, self.read(), step), moved)
            return
        (index,) = moved
        visible = {name: beside(local, named[index]) for name, named in self.visible.items()}
        self.ledger.forward(book, visible, step)


def beside(variable: Any, other: Any) -> Any:
    """If `other` is mirrored, its copy on the device of `variable`."""
    if not isinstance(other, tf.distribute.DistributedValues):
        return other
    return next(copy for copy in other.values if copy.device == variable.device)


def check_elementwise(rule: Rule, scalars: Values) -> None:
    """Refuses a rule that would give other numbers on a sheet than on each of its members."""
    random = np.random.default_rng(0)
    tensors = {name: random.uniform(1, 2, (3, 2)) for name in (GRADIENT, *rule.registers)}
    scalars = {**scalars, STEP: tf.constant(scalars[STEP], tf.float64)}

    def result(move: Move, part: Any) -> np.ndarray:
        parts = {name: tf.constant(tensor[part]) for name, tensor in tensors.items()}
        return np.broadcast_to(move({**scalars, **parts}), tensors[WEIGHT][part].shape)

    for move in rule.moves:
        together, alone = result(move, np.s_[:, :])[2, 1], result(move, np.s_[2:, 1:])[0, 0]
        if not np.isclose(together, alone, rtol=1e-9, atol=0, equal_nan=True):
            raise ValueError(
                "With `history`, formulas must work element by element. Received: a move of "
                f"{move.register!r} that mixes elements. Remove `history`."
            )


def check_memory(layouts: Sequence[Layout], history: int) -> None:
    """Refuses a history that the machine could not hold, before any of it is allocated."""
    if not hasattr(os, "sysconf"):
        return
    needed = sum(math.prod(shape) * kind.size for one in layouts for shape, kind in one.values())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory / 2:
        raise ValueError(
            f"A history may take at most half of the machine's {memory / 2**30:.1f} GiB. Received: "
            f"history={history}, which needs {needed / 2**30:.1f} GiB. Choose a shorter one. "
            "Plain SGD, Nesterov and RMSprop without momentum need far more than other rules."
        )
