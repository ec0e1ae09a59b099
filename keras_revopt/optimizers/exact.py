"""Going back bit for bit, through the history."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_revopt.arithmetic.sparse import Inputs
from keras_revopt.optimizers.account import Account
from keras_revopt.optimizers.book import Book, Head, depth
from keras_revopt.optimizers.errors import IrreversibleError, WrongGradientError
from keras_revopt.optimizers.journal import Entry
from keras_revopt.optimizers.ledger import Step
from keras_revopt.optimizers.sheets import checksum
from keras_revopt.rules import GRADIENT, WEIGHT

# Runs the step again at the variables' values, and returns what the update would be given.
Replay = Callable[[], Mapping[int, Inputs]]


class Position(NamedTuple):
    """Where one sheet's history stands. A step back makes a new one, and writes nothing."""

    account: Account
    book: Book
    visible: Book
    left: int  # Steps that can still be undone.
    why: str  # And why no more.
    bypassed: int
    stepped: bool = False

    @classmethod
    def of(cls, account: Account, history: int) -> "Position":
        book, visible = tf.nest.map_structure(tf.convert_to_tensor, account.book), account.read()
        head = Head.read(book["head"], len(account.sheet.shapes))
        left = depth(book, head)
        if head.count and _checksum(visible) != head.mark:
            left, why = 0, "the weights or slots were changed from outside, which ends a history"
        elif left == int(head.count - head.start):
            why = (
                "the history starts after it. A new one starts when the weights are changed from "
                "outside, and when they return to the range of fixed point after an overflow"
            )
        elif left == history:
            why = f"history={history} no longer holds it. Train with a longer `history`"
        else:
            why = (
                f"the stack of history={history} ran out early, since the decays were stronger "
                "than when the optimizer was built, or the values spiked often. Train with a "
                "longer `history`"
            )
        return cls(account, book, visible, left, why, int(head.bypassed))

    def require_step(self) -> None:
        if not self.left:
            raise IrreversibleError(f"This step cannot be undone: {self.why}.")

    def first_half(self, step: Step) -> "Position":
        """The position with the earlier weight."""
        ledger = self.account.ledger
        if self.bypassed:
            part, visible = ledger.undo_bypass(self.book, self.visible, step.members)
        else:
            part, weight = ledger.undo_weight(self.book, self.visible, step)
            visible = {**self.visible, WEIGHT: weight}
        return self._replace(book={**self.book, **part}, visible=visible)

    def second_half(self, step: Step) -> "Position | None":
        """The position before the step, or `None` if its inputs were not those of `step`."""
        done = self._replace(left=self.left - 1, stepped=True, bypassed=max(self.bypassed - 1, 0))
        if self.bypassed:
            mark = Head.read(self.book["head"], len(self.account.sheet.shapes)).mark
            return done if done.bypassed or _checksum(self.visible) == mark else None
        part, slots, true = self.account.ledger.undo_slots(self.book, self.visible, step)
        done = done._replace(book={**self.book, **part}, visible={**self.visible, **slots})
        return done if true else None


_checksum = tf.function(checksum, jit_compile=True, autograph=False)


class Exact:
    """Undoes updates on tensors of its own, which `results` hands over."""

    def __init__(self, optimizer: Any) -> None:
        kept = optimizer._kept
        self._functions = optimizer._way_back.functions
        self._members = functools.cache(lambda sheet, moved: sheet.members(moved))
        self.state = tuple(
            [Position.of(account, optimizer.history) for account in accounts]
            for accounts in (kept.accounts, kept.averages)
        )

    def show_weights(self) -> None:
        """Gives the model's variables the weights reached so far."""
        self._show(self.state[0])

    def _show(self, positions: list[Position]) -> None:
        accounts = [position.account for position in positions]

        def show(weights: list[tf.Tensor]) -> None:
            for account, weight in zip(accounts, weights, strict=True):
                account.write({WEIGHT: weight}, account.sheet.shapes)

        if "show" not in self._functions:
            self._functions["show"] = tf.function(show, autograph=False)
        self._functions["show"]([position.visible[WEIGHT] for position in positions])

    def undo_update(self, entry: Entry, replay: Replay) -> None:
        positions = list(self.state[0])
        scalars, steps = tf.constant(list(entry.scalars.values()), tf.float64), {}
        for number, position in enumerate(positions):
            if moved := position.account.moved_among(set(entry.moved)):
                position.require_step()
                steps[number] = Step({}, scalars, self._members(position.account.sheet, moved))
                positions[number] = position.first_half(steps[number])
        self._show(positions)
        inputs = replay()
        for number, step in steps.items():
            earlier = None
            if number in inputs:
                earlier = positions[number].second_half(step._replace(inputs=inputs[number]))
            if earlier is None:
                raise WrongGradientError(
                    " It must have the same bits, so compute it as training did: compiled if that"
                    " was compiled, on the same kind of device, with the same random seeds."
                )
            positions[number] = earlier
        self.state = (positions, self.state[1])

    def undo_average(self, momentum: float) -> None:
        positions, scalars = [], tf.constant([momentum], tf.float64)
        for position, followed in zip(self.state[1], self.state[0], strict=True):
            position.require_step()
            sheet = position.account.sheet
            members = self._members(sheet, tuple(sheet.shapes))
            step = Step({GRADIENT: followed.visible[WEIGHT]}, scalars, members)
            earlier = position.first_half(step).second_half(step)
            if earlier is None:
                raise IrreversibleError(
                    "This step cannot be undone: the weights are not those that their moving "
                    "average followed, so they were changed from outside."
                )
            positions.append(earlier)
        self.state = (self.state[0], positions)

    def results(self) -> list[tuple[Any, tf.Tensor]]:
        """Each variable to change, with its new value."""
        changes = []
        for position in (*self.state[0], *self.state[1]):
            if position.stepped and position.bypassed:
                raise IrreversibleError(
                    "These steps follow a gradient that was not finite, or too large for fixed "
                    "point, so only the state before that one is known. Use `kr.rewind`, and go "
                    f"back {position.bypassed} more. Nothing was changed."
                )
            account = position.account
            changes += [(account.book[name], position.book[name]) for name in account.ledger.moving]
            for name, packed in position.visible.items():
                values = account.sheet.unpack(packed)
                changes += [(account.visible[name][i], value) for i, value in values.items()]
        return changes


def undoable_steps(optimizer: Any, entries: Callable[[int], Entry | None], updates: int) -> int:
    """How many of the `updates` taken every sheet that they moved can undo."""
    accounts = optimizer._kept.accounts
    left = [Position.of(account, optimizer.history).left for account in accounts]

    @functools.cache
    def sheets(moved: Collection[int]) -> list[int]:
        return [n for n, account in enumerate(accounts) if account.moved_among(set(moved))]

    for steps in range(updates):
        entry = entries(updates - 1 - steps)
        if entry is None or not all(left[number] for number in sheets(entry.moved)):
            return steps
        for number in sheets(entry.moved):
            left[number] -= 1
    return updates
