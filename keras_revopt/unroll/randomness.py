"""The random numbers of a plain graph, under XLA too, so that dropout masks are those of `fit`.

XLA draws the same Philox bits as TensorFlow's kernels, but scrambles the seed and makes floats of
the bits in other ways.
"""

import math

import tensorflow as tf

from keras_revopt.unroll.derivatives import Operation
from keras_revopt.unroll.program import Tensor

_PHILOX = 1
_SCRAMBLER = 0x02461E293EC8F720  # the key under which TensorFlow turns a seed into a key


def draw_as_plain_graphs_do() -> None:
    """Rewires the draws that have been traced so far."""
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if operation.type not in _DRAWS or not operation.outputs[0].shape.is_fully_defined():
            continue
        drawn, source = operation.outputs[0], operation.inputs[1].op
        known = drawn.dtype in (tf.float32, tf.float64, tf.int32)
        if known and source.type == "StatelessRandomGetKeyCounter":
            same = tf.reshape(_DRAWS[operation.type](operation, source.inputs[0]), drawn.shape)
            for consumer in drawn.consumers():
                for index, tensor in enumerate(list(consumer.inputs)):
                    if tensor is drawn:
                        consumer._update_input(index, same)


def _bits(seed: Tensor, count: int) -> Tensor:
    def philox(key: Tensor, counter: Tensor, count: int, dtype: tf.DType) -> Tensor:
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[count], key=key, counter=counter, alg=_PHILOX, dtype=dtype
        )

    words = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = philox(tf.constant([_SCRAMBLER], tf.uint64), words, 2, tf.uint64)
    counter = tf.concat([tf.constant([0], tf.uint64), mixed[1:]], 0)
    return tf.bitcast(philox(mixed[:1], counter, count, tf.uint32), tf.int32)


def _fractions(seed: Tensor, count: int, dtype: tf.DType) -> Tensor:
    if dtype == tf.float32:
        return tf.cast(_bits(seed, count) & (2**23 - 1), dtype) * 2.0**-23
    high, low = tf.unstack(tf.reshape(tf.cast(_bits(seed, 2 * count), tf.int64), [-1, 2]), axis=1)
    return tf.cast((high & (2**20 - 1)) * 2**32 + (low & (2**32 - 1)), dtype) * 2.0**-52


def _uniform(operation: Operation, seed: Tensor) -> Tensor:
    drawn = operation.outputs[0]
    return _fractions(seed, drawn.shape.num_elements(), drawn.dtype)


def _normal(operation: Operation, seed: Tensor) -> Tensor:
    """By the Box-Muller transform."""
    count, dtype = operation.outputs[0].shape.num_elements(), operation.outputs[0].dtype
    size, turn = tf.unstack(tf.reshape(_fractions(seed, count + count % 2, dtype), [-1, 2]), axis=1)
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(size, 1e-7))), 2 * math.pi * turn
    return tf.reshape(tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], 1), [-1])[:count]


def _integers(operation: Operation, seed: Tensor) -> Tensor:
    low, high = (tf.cast(bound, tf.int64) for bound in operation.inputs[4:])
    bits = tf.cast(_bits(seed, operation.outputs[0].shape.num_elements()), tf.int64) & (2**32 - 1)
    return tf.cast(low + bits % (high - low), tf.int32)


_DRAWS = {
    "StatelessRandomUniformV2": _uniform,
    "StatelessRandomNormalV2": _normal,
    "StatelessRandomUniformIntV2": _integers,
}
