"""All that an optimizer keeps beyond Keras's own state, and how it is saved."""

import json
import logging
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.optimizers.journal import Journal
from keras_revopt.optimizers.ledger import Book, Ledger

FORMAT = 1

logger = logging.getLogger(__name__)


class Account(NamedTuple):
    """The exact history of one tensor: its programs, hidden variables and visible variables."""

    ledger: Ledger
    book: Book
    visible: Book


def open_account(ledger: Ledger, visible: Book, layout: dict[str, tuple[Any, Any]]) -> Account:
    book = {
        name: tf.Variable(tf.zeros(shape, dtype), trainable=False, name=name)
        for name, (shape, dtype) in layout.items()
    }
    return Account(ledger, book, visible)


def check_memory(layouts: Sequence[dict[str, tuple[Any, Any]]], history: int) -> None:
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


class Seeds(tf.train.experimental.PythonState):
    """The random states that the training step draws from, such as dropout's.

    Keras saves none, so a loaded model could neither resume identically nor replay a step.
    """

    def __init__(self) -> None:
        self.variables: list[tf.Variable] = []
        self._loaded: list[list[int]] = []

    def watch_trace(self) -> None:
        """Notes the states that the function being traced has used, and gives them any loaded."""
        graph, found = tf.compat.v1.get_default_graph(), {}
        while graph.building_function:
            found.update({id(v): v for v in graph.variables if is_seed(v)})
            graph = graph.outer_graph
        known = {id(v) for v in self.variables}
        self.variables += [v for key, v in found.items() if key not in known]
        self._hand_over()

    def serialize(self) -> str:
        return json.dumps(self._loaded or [v.numpy().tolist() for v in self.variables])

    def deserialize(self, string_value: str) -> None:
        self._loaded = json.loads(string_value)
        self._hand_over()

    def _hand_over(self) -> None:
        if len(self._loaded) == len(self.variables):
            with tf.init_scope():
                for variable, state in zip(self.variables, self._loaded, strict=True):
                    variable.assign(state)
            self._loaded = []


def is_seed(variable: Any) -> bool:
    return "seed_generator_state" in variable.name


class Contents:
    """A plain holder, so that neither Keras nor TensorFlow wraps or walks what it holds."""

    def __init__(self) -> None:
        self.journal: Journal
        self.registers: list[Book] = []
        self.accounts: dict[int, Account] = {}
        self.averages: dict[int, Account] = {}
        self.seeds = Seeds()
        self.variables: dict[str, tf.Variable] = {}


class Record(keras.layers.Layer):
    """Saves the contents in `.keras`, `.weights.h5` and `tf.train.Checkpoint` files.

    A layer is the public way to have Keras save a group of its own. That leaves the optimizer's
    group as its namesake writes it, so each loads the other's files.
    """

    def __init__(self, contents: Contents, history: int | None) -> None:
        super().__init__(name="record")
        self.built = True
        self.contents = contents
        contents.variables["journal"] = contents.journal.rows
        for kind, accounts in (("weight", contents.accounts), ("average", contents.averages)):
            for index, account in accounts.items():
                for name, variable in account.book.items():
                    contents.variables[f"{kind}_{index}_{name}"] = variable
        tracked = tf.train.Checkpoint(seeds=contents.seeds, **contents.variables)
        # A checkpoint of another format or length then matches nothing, and starts a new history.
        self._track_trackable(tracked, f"format_{FORMAT}_history_{history or 0}")

    def save_own_variables(self, store: Any) -> None:
        store["format"] = np.array(FORMAT)
        store["seeds"] = np.array(json.loads(self.contents.seeds.serialize()), np.int64)
        for name, variable in self.contents.variables.items():
            store[name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        variables = self.contents.variables
        saved = {name: np.asarray(store[name]) for name in list(store.keys())}
        version = int(saved.pop("format", FORMAT))
        if version > FORMAT:
            raise ValueError(
                f"This release of keras-revopt reads optimizer state up to format {FORMAT}. "
                f"Received: format {version}. Upgrade keras-revopt."
            )
        self.contents.seeds.deserialize(json.dumps(saved.pop("seeds", np.zeros(0)).tolist()))
        if saved.keys() == variables.keys() and all(
            saved[name].shape == v.shape for name, v in variables.items()
        ):
            for name, variable in variables.items():
                variable.assign(saved[name])
            return
        logger.info("The file holds no history of this optimizer's kind; a new one starts.")
        for variable in variables.values():
            variable.assign(tf.zeros_like(variable))
