"""An optimizer's exact history: an account for each sheet of its variables."""

import functools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_revopt.arithmetic.sparse import Inputs
from keras_revopt.optimizers.book import Book
from keras_revopt.optimizers.ledger import Layout, Ledger, Step
from keras_revopt.optimizers.sheets import Sheet
from keras_revopt.rules import WEIGHT, Add, Rule, Scale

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
        self.write(self.ledger.forward(book, self.read(), step), moved)


def beside(variable: Any, other: Any) -> Any:
    """If `other` is mirrored, its copy on the device of `variable`."""
    if not isinstance(other, tf.distribute.DistributedValues):
        return other
    return next(copy for copy in other.values if copy.device == variable.device)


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
