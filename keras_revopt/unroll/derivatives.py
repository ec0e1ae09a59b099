"""First and second derivatives, with TensorFlow's faulty second derivatives replaced.

The first derivative is training's gradient, as `fit` takes it. The second must be the true
derivative of the numbers computed, so it looks through `stop_gradient` and custom gradients.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from keras_revopt.unroll.program import Nest, Tensor

Operation = Any


def training_gradients(loss: Tensor, weights: list[Tensor], seed: Any = None) -> list[Any]:
    """As a tape gives them: tensors, `IndexedSlices` or `None`."""
    mend()
    return tf.gradients(loss, weights, seed, stop_gradients=weights)


def pull_back(outputs: Nest, inputs: Nest, cotangents: Nest) -> Nest:
    """The vector-Jacobian product, dense, with the `inputs` taken as independent."""
    _replace_gradients({**REPLACED, "StopGradient": _identity, "IdentityN": _identity})
    sources = tf.nest.flatten(inputs)
    found = tf.gradients(
        tf.nest.flatten(outputs), sources, tf.nest.flatten(cotangents), stop_gradients=sources
    )
    dense = [
        tf.zeros_like(source) if gradient is None else tf.ensure_shape(gradient, source.shape)
        for source, gradient in zip(sources, found, strict=True)
    ]
    return tf.nest.pack_sequence_as(inputs, dense)


def mend() -> None:
    """Gives the operations traced so far gradients that can be differentiated again."""
    _replace_gradients(REPLACED)


def _replace_gradients(functions: dict[str, Callable[..., Any]]) -> None:
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if operation.type in functions and _is_replaceable(operation):
            operation._gradient_function = functions[operation.type]


def _is_replaceable(operation: Operation) -> bool:
    if operation.type in _POOLS:
        shape = operation.inputs[0].shape[1:]
        simple = shape.is_fully_defined() and operation.get_attr("padding") != b"EXPLICIT"
        return simple and control_flow_util.GraphOrParentsInXlaContext(operation.graph)
    if operation.type in _RESIZES:
        known = [tf.get_static_value(tensor) is not None for tensor in operation.inputs[1:]]
        return all(known) and operation.inputs[0].shape[1:].is_fully_defined()
    return True


def _identity(operation: Operation, *gradients: Tensor) -> list[Tensor]:
    return list(gradients)


def _cross_entropy(operation: Operation, gradient: Tensor, _: Tensor) -> tuple:
    """The fused kernel's second derivative leaves out the labels."""
    logits, labels = operation.inputs
    gradient = gradient[:, None]
    if not labels.dtype.is_floating:
        labels = tf.one_hot(labels, tf.shape(logits)[1], dtype=logits.dtype)
        return gradient * (tf.nn.softmax(logits) - labels), None
    return gradient * (tf.nn.softmax(logits) - labels), -gradient * tf.nn.log_softmax(logits)


def _resize(operation: Operation, gradient: Tensor) -> list[Tensor | None]:
    """A resize's own gradient op has no derivative. It is a matrix along each axis."""
    images, *rest = operation.inputs
    height, width = images.shape[1:3]
    settings = [tf.get_static_value(tensor) for tensor in rest]
    attributes = {n: operation.get_attr(n) for n in operation.node_def.attr if n[0] not in "T_"}
    kernel = getattr(tf.raw_ops, operation.type)
    names = [argument.name for argument in operation.op_def.input_arg]

    def resized(image: np.ndarray) -> np.ndarray:
        arguments = dict(zip(names, [image[None].astype("float32"), *settings], strict=True))
        with tf.init_scope(), tf.device("CPU:0"):
            return kernel(**arguments, **attributes)[0].numpy()

    # Each channel of the probe lights one row, or one column.
    rows = resized(np.repeat(np.eye(height)[:, None], width, 1))[:, 0]
    columns = resized(np.repeat(np.eye(width)[None], height, 0))[0]
    gradient = tf.einsum("bhwc,hi->biwc", gradient, tf.constant(rows, gradient.dtype))
    gradient = tf.einsum("biwc,wj->bijc", gradient, tf.constant(columns, gradient.dtype))
    return [tf.cast(gradient, images.dtype), *[None] * len(rest)]


def _max_pool(operation: Operation, gradient: Tensor) -> Tensor:
    """Under XLA, the second derivative of max pooling is rounded to 16 bits."""
    values, maxima = operation.inputs[0], operation.outputs[0]
    window, strides = operation.get_attr("ksize"), operation.get_attr("strides")
    counts, sizes = [1, *maxima.shape[1:]], [1, *values.shape[1:]]
    spans = [(n - 1) * s + w for n, s, w in zip(counts, strides, window, strict=True)]
    excess = [max(span - size, 0) for span, size in zip(spans, sizes, strict=True)]
    padding = [[extra // 2, extra - extra // 2] for extra in excess]

    def views() -> Iterator[Tensor]:
        padded = tf.pad(values, padding, constant_values=-np.inf) if any(excess) else values
        for offsets in itertools.product(*map(range, window)):
            index = [
                slice(offset, offset + span - size + 1, stride)
                for offset, span, size, stride in zip(offsets, spans, window, strides, strict=True)
            ]
            yield padded[(slice(None), *index[1:])]

    with tf.GradientTape() as tape:
        tape.watch(values)
        *others, chosen = views()
        for view in reversed(others):  # so that the first of equal maxima wins
            chosen = tf.where(tf.equal(view, maxima), view, chosen)
    return tape.gradient(chosen, values, gradient)


_POOLS = ("MaxPool", "MaxPool3D")
_RESIZES = ("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ScaleAndTranslate")
REPLACED: dict[str, Callable[..., Any]] = {
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
}
REPLACED.update(dict.fromkeys(_POOLS, _max_pool))
REPLACED.update(dict.fromkeys(_RESIZES, _resize))
