"""What the trainer returns."""

from dataclasses import dataclass, field
from typing import Any

from keras_revopt.unroll.program import Tensor


@dataclass(frozen=True, repr=False)
class TrainedState:
    """The end of a run. The model itself is untouched until `apply_to`.

    Attributes:
        weights: Tensors, in the order of `model.trainable_variables`. NaN if the run diverged.
        non_trainable: Tensors, in the order of `model.non_trainable_variables`.
        diverged_at: The step, from 0, at which the run diverged, or `None`. Inside a
            `tf.function`, an integer tensor that is -1 for none.
    """

    weights: list[Tensor]
    non_trainable: list[Tensor]
    diverged_at: Any
    _statistics: tuple[int, ...] = ()

    def apply_to(self, model: Any) -> None:
        """Assigns the weights, statistics and seeds to `model`, or to one built the same way."""
        if isinstance(self.diverged_at, int):
            raise ValueError(
                f"This run diverged at step {self.diverged_at}, so it has no weights to apply. "
                "Lower the learning rate, or clip the gradients."
            )
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        values = [*self.weights, *self.non_trainable]
        shapes = [[tuple(item.shape) for item in items] for items in (values, variables)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The model's variables must have the shapes that were trained: {shapes[0]}. "
                f"Received: {shapes[1]}."
            )
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def __repr__(self) -> str:
        return f"TrainedState({len(self.weights)} weights, diverged_at={self.diverged_at})"


@dataclass(frozen=True, repr=False)
class Hypergradients:
    """A validation loss, and its derivatives through training.

    Attributes:
        loss: A scalar tensor. NaN if the run diverged, as is every gradient then.
        gradients: For each hyperparameter given, a tensor of its shape.
        strategy: What really ran: "reversible", "checkpointed" or "stored".
        bytes_kept: What was held between the two passes.
        state: The trained weights.
        metrics: For each further metric asked for, its own `Hypergradients`.
    """

    loss: Tensor
    gradients: dict[str, Any]
    strategy: str
    bytes_kept: Any
    state: TrainedState
    metrics: dict[str, "Hypergradients"] = field(default_factory=dict)

    @property
    def diverged_at(self) -> Any:
        """As in `TrainedState`."""
        return self.state.diverged_at

    def __repr__(self) -> str:
        ending = "" if self.diverged_at is None else f", diverged_at={self.diverged_at}"
        return (
            f"Hypergradients(loss={self.loss}, gradients for {list(self.gradients)}, "
            f"strategy={self.strategy!r}, bytes_kept={self.bytes_kept}{ending})"
        )
