"""Going back bit for bit, through the history."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_revopt.arithmetic.sparse import Inputs
from keras_revopt.optimizers import ledger
from keras_revopt.optimizers.errors import IrreversibleError, WrongGradientError
from keras_revopt.optimizers.journal import Entry
from keras_revopt.optimizers.ledger import Book, Ledger
from keras_revopt.optimizers.record import Account
from keras_revopt.rules import GRADIENT, WEIGHT, Add, Rule, Scale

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

# Given weights by index, returns the gradients that the update would take there.
Replay = Callable[[Mapping[int, tf.Tensor]], Mapping[int, Inputs]]


def depth(account: Account) -> int:
    """How many steps of one tensor can be undone."""
    return 0 if _changed(account) else Ledger.depth(account.book)


def _changed(account: Account) -> bool:
    head = account.book["head"].numpy()
    return bool(head[ledger.COUNT] and ledger.checksum(account.visible) != head[ledger.MARK])


class _Position:
    """Where one tensor's history stands. A step back makes a new one, and writes nothing."""

    def __init__(self, account: Account, book: Book, visible: Book, left: int) -> None:
        self.account, self.book, self.visible, self.left = account, book, visible, left

    @classmethod
    def of(cls, account: Account) -> "_Position":
        book, visible = tf.nest.map_structure(tf.convert_to_tensor, (account.book, account.visible))
        return cls(account, book, visible, depth(account))

    def after(self, moved: Book, visible: Book) -> "_Position":
        return _Position(self.account, {**self.book, **moved}, visible, self.left - 1)

    def require_step(self, history: int) -> None:
        if self.left:
            return
        head = self.account.book["head"].numpy()
        if head[ledger.OVERFLOWED]:
            why = "a gradient was not finite, or too large for fixed point, in the last step"
        elif _changed(self.account):
            why = "the weights or slots were changed from outside, which starts a new history"
        elif self.book["head"][ledger.COUNT] == head[ledger.START]:
            why = (
                "the history starts after it. A new one starts when the weights are changed from "
                "outside, and after a gradient that is not finite or overflows"
            )
        else:
            why = f"it is no longer held by history={history}. Train with a longer `history`"
        raise IrreversibleError(f"This step cannot be undone: {why}.")


class Exact:
    """Undoes updates on tensors of its own, which `results` hands over."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        kept = optimizer._kept
        self.state = (
            {index: _Position.of(account) for index, account in kept.accounts.items()},
            {index: _Position.of(account) for index, account in kept.averages.items()},
        )

    def weights(self) -> dict[int, tf.Tensor]:
        return {index: position.visible[WEIGHT] for index, position in self.state[0].items()}

    def undo_update(self, entry: Entry, replay: Replay) -> None:
        positions = dict(self.state[0])
        moved = [index for index in entry.moved if index in positions]
        for index in moved:
            positions[index].require_step(self._optimizer.history)
        scalars = tf.constant(list(entry.scalars.values()), tf.float64)
        books, weights = {}, self.weights()
        for index in moved:
            position = positions[index]
            part, weights[index] = position.account.ledger.undo_weight(position.book, {}, scalars)
            books[index] = {**position.book, **part}
        inputs = replay(weights)
        for index in moved:
            part, visible, true = positions[index].account.ledger.undo_slots(
                books[index], weights[index], inputs[index], scalars
            )
            if not true:
                raise WrongGradientError(
                    " It must have the same bits, so compute it as training did: compiled if that"
                    " was compiled, on the same kind of device, with the same random seeds."
                )
            positions[index] = positions[index].after(part, visible)
        self.state = (positions, self.state[1])

    def undo_average(self, momentum: float) -> None:
        positions, weights = dict(self.state[1]), self.weights()
        scalars = tf.constant([momentum], tf.float64)
        for index, position in positions.items():
            position.require_step(self._optimizer.history)
            inputs = {GRADIENT: weights[index]}
            part, average = AVERAGE_LEDGER.undo_weight(position.book, inputs, scalars)
            book = {**position.book, **part}
            part, visible, true = AVERAGE_LEDGER.undo_slots(book, average, inputs, scalars)
            if not true:
                raise IrreversibleError(
                    "This step cannot be undone: the weights are not those that their moving "
                    "average followed, so they were changed from outside."
                )
            positions[index] = position.after(part, visible)
        self.state = (self.state[0], positions)

    def results(self) -> list[tuple[Any, tf.Tensor]]:
        """Each variable to change, with its new value."""
        changes = []
        for position in (*self.state[0].values(), *self.state[1].values()):
            ledger, book, visible = position.account
            changes += [(book[name], v) for name, v in ledger.moving_part(position.book).items()]
            changes += [(visible[name], value) for name, value in position.visible.items()]
        return changes
