"""All that an optimizer keeps beyond Keras's own state, and how it is saved."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_revopt.optimizers.account import Account
from keras_revopt.optimizers.book import Book
from keras_revopt.optimizers.journal import Journal

# Raise it when anything stored changes its meaning: a book, the journal, or how sheets are cut.
# Format 2 adds "decays", and rows of the journal whose fingerprint is broad.
FORMAT = 2
# The earliest format whose variables are laid out as now.
_LAYOUT = 1

Shapes = Mapping[str, tuple[int, ...]]

logger = logging.getLogger(__name__)


class Seeds(tf.train.experimental.PythonState):
    """The random states that the training step draws from, such as dropout's.

    Keras saves none, so a loaded model could neither resume identically nor replay a step.
    """

    def __init__(self) -> None:
        self.variables: list[tf.Variable] = []
        self._loaded: list[list[int]] = []

    def watch_trace(self) -> None:
        """Notes the states that the function being traced has used, and gives them any loaded."""
        graph = tf.compat.v1.get_default_graph()
        while graph.outer_graph.building_function:
            graph = graph.outer_graph
        # In the order of first use, which is the same in every process.
        with tf.init_scope():
            seeds = [_whole(v) for v in graph._watched_variables if is_seed(v)]
            used = {id(_first_copy(v).handle): v for v in seeds}
        found = [used[id(handle)] for handle in graph.external_captures if id(handle) in used]
        self.variables = list({id(v): v for v in [*self.variables, *found]}.values())
        self._hand_over()

    def serialize(self) -> str:
        return json.dumps(self._loaded or [v.numpy().tolist() for v in self.variables])

    def deserialize(self, string_value: str) -> None:
        self._loaded = json.loads(string_value)
        self._hand_over()

    def _hand_over(self) -> None:
        if self._loaded and len(self._loaded) == len(self.variables):
            with tf.init_scope():
                for variable, state in zip(self.variables, self._loaded, strict=True):
                    variable.assign(state)
            self._loaded = []


def is_seed(variable: Any) -> bool:
    return "seed_generator_state" in variable.name


def _whole(variable: Any) -> Any:
    """The mirrored variable that this is a copy of, or itself."""
    return getattr(variable, "_distributed_container", lambda: variable)()


def _first_copy(variable: Any) -> Any:
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


class Contents:
    """A plain holder, so that neither Keras nor TensorFlow wraps or walks what it holds."""

    def __init__(self) -> None:
        self.journal: Journal
        self.registers: list[Book] = []
        self.accounts: list[Account] = []
        self.averages: list[Account] = []
        # While an update runs: its step and hyperparameters, by dtype.
        self.scalars: dict[Any, dict[str, Any]] | None = None
        self.seeds = Seeds()
        self.scaler: Any = None
        self.fused: dict[Any, Any] = {}
        self.decays: list[bool] = []  # whether weight decay may reach each variable
        self.traced = False  # then a graph holds the variables, and they cannot be replaced
        # Fits the optimizer to a file's `decays`, and to its variables' shapes by name.
        self.adopt: Callable[[list[bool], Shapes], None]

    @property
    def variables(self) -> dict[str, tf.Variable]:
        if not hasattr(self, "journal"):
            return {}
        found = {"journal": self.journal.rows, "scalings": self.journal.scalings}
        for kind, accounts in (("weight", self.accounts), ("average", self.averages)):
            for index, account in enumerate(accounts):
                found |= {f"{kind}_{index}_{name}": v for name, v in account.book.items()}
        return found


class Record(keras.layers.Layer):
    """Saves the contents in `.keras`, `.weights.h5` and `tf.train.Checkpoint` files.

    A layer is the public way to have Keras save a group of its own. That leaves the optimizer's
    group as its namesake writes it, so each loads the other's files.
    """

    def __init__(self, contents: Contents, history: int | None) -> None:
        super().__init__(name="record")
        self.built = True
        self.contents, self._history = contents, history
        self._track()

    def _track(self) -> None:
        tracked = tf.train.Checkpoint(seeds=self.contents.seeds, **self.contents.variables)
        # A checkpoint of another layout or length then matches nothing, and starts a new history.
        name = f"format_{_LAYOUT}_history_{self._history or 0}"
        self._track_trackable(tracked, name, overwrite=True)

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        # A SavedModel cannot go back, nor hold the seeds, which are Python's.
        return {} if save_type == "savedmodel" else super()._trackable_children(save_type, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        store["format"] = np.array(FORMAT)
        store["decays"] = np.array(self.contents.decays, bool)
        store["seeds"] = np.array(json.loads(self.contents.seeds.serialize()), np.int64)
        for name, variable in self.contents.variables.items():
            store[name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        contents = self.contents
        saved = {name: np.asarray(store[name]) for name in list(store.keys())}
        version = int(saved.pop("format", FORMAT))
        if version > FORMAT:
            raise ValueError(
                f"This release of keras-revopt reads optimizer state up to format {FORMAT}. "
                f"Received: format {version}. Upgrade keras-revopt."
            )
        contents.seeds.deserialize(json.dumps(saved.pop("seeds", np.zeros(0)).tolist()))
        decays = saved.pop("decays", np.array(contents.decays)).tolist()
        shapes = {name: array.shape for name, array in saved.items()}
        if not contents.traced and shapes.get("journal") == contents.journal.rows.shape:
            contents.adopt(decays, shapes)
            self._track()
        variables = contents.variables
        fits = shapes == {name: tuple(variable.shape) for name, variable in variables.items()}
        fits &= decays == contents.decays
        if not fits and self._history and "weight_0_head" in saved:
            logger.warning(
                "The file's history is of another length, rule or weight decay than this "
                "optimizer's, so a new one starts. The weights and slots are loaded."
            )
        for name, variable in variables.items():
            variable.assign(saved[name] if fits else tf.zeros_like(variable))
