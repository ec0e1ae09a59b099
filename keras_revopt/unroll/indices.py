"""Checking tokens and labels, which XLA would clamp or turn to NaN without a word."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_revopt.unroll import vetting
from keras_revopt.unroll.network import Network
from keras_revopt.unroll.program import Tensor

_HANDING_ON = ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze")
# Keras's `take` selects between an index and, where that is negative, its wrapped form.
_WRAPPING = ("Less", "AddV2")


class Range(NamedTuple):
    """The tensor at `position` in a batch must hold values from `low` to below `high`."""

    position: int
    low: int
    high: int
    user: str


def ranges_of(network: Network, loss: Tensor, batch: Sequence[Tensor]) -> list[Range]:
    """For the tensors of `batch` that a traced `loss` looks up or takes as classes."""
    ranges = []
    for operation in vetting.ancestors([loss]):
        if operation.type == "SparseSoftmaxCrossEntropyWithLogits":
            high = operation.inputs[0].shape[-1]
        elif operation.type == "GatherV2" and operation.inputs[0].shape.rank == 2:
            axis = operation.inputs[2].op
            first_axis = axis.type == "Const" and list(axis.get_attr("value").int_val) == [0]
            high = operation.inputs[0].shape[0] if first_axis else None
        else:
            continue
        source, wraps = _source(operation.inputs[1])
        user = vetting.culprit(network, operation.name)
        ranges += [
            Range(position, -high * wraps, high, user)
            for position, tensor in enumerate(batch)
            if tensor is source and high
        ]
    return ranges


def check(ranges: Sequence[Range], values: Sequence[Any]) -> None:
    """`values` holds each tensor of the data, or just its extremes."""
    for position, low, high, user in ranges:
        if tf.is_symbolic_tensor(values[position]):
            continue
        for extreme in (np.min(values[position]), np.max(values[position])):
            if not low <= extreme < high:
                raise ValueError(
                    f"The labels or tokens that {user} takes must be from 0 to {high - 1}. "
                    f"Received: {extreme}. Correct the data, or widen the layer."
                )


def _source(tensor: Tensor) -> tuple[Tensor, bool]:
    wraps = False
    while True:
        operation = tensor.op
        if operation.type in _HANDING_ON:
            tensor = operation.inputs[0]
        elif (
            operation.type == "SelectV2"
            and tuple(given.op.type for given in operation.inputs)[:2] == _WRAPPING
        ):
            tensor, wraps = operation.inputs[-1], True
        else:
            return tensor, wraps
