"""Checking the derivatives of unfamiliar operations against finite differences, one at a time.

A check of the whole model would drown in the kinks of its ReLUs. One operation, moved along one
coordinate, seldom crosses a kink, and a fault in it names its layer.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from keras_revopt.unroll import derivatives, vetting
from keras_revopt.unroll.derivatives import Operation
from keras_revopt.unroll.network import Network
from keras_revopt.unroll.program import TRACING, Tensor, specs_of

_COORDINATES, _MAY_FAIL = 12, 3
_STEP, _TOLERANCE = 3e-3, 0.02


def check_second_derivatives(
    network: Network, loss: Callable, weights: Tensor, given: Any, watched: Collection[int]
) -> None:
    """Raises a `ValueError` that names the layer, if one fails."""
    rng, layout = np.random.default_rng(0), specs_of((weights, given))
    probes: list[_Probe] = []

    def graph(*flat: Tensor) -> Tensor:
        weights, given = tf.nest.pack_sequence_as(layout, flat)
        value, _ = loss(network.split(weights), given)
        data = [given.batch[index] for index in watched]
        varying = {tensor.ref() for tensor in tf.nest.flatten((weights, given.named, data))}
        feeding = vetting.ancestors([value])
        derivatives.mend()
        suspects = []
        for operation in tf.compat.v1.get_default_graph().get_operations():
            inputs = [tensor for tensor in operation.inputs if tensor.ref() in varying]
            if operation in feeding and inputs:
                outputs = [
                    t for t in operation.outputs if t.dtype.is_floating or t.dtype == tf.variant
                ]
                varying.update(tensor.ref() for tensor in outputs)
                if outputs and vetting.is_unknown(operation):
                    suspects.append((operation, inputs))
        # Every first derivative comes before any second, which looks through custom gradients.
        with vetting.naming_the_layer(network):
            probes[:] = [_Probe(*suspect) for suspect in suspects]
            for probe in probes:
                probe.differentiate()
        return value

    with TRACING:
        traced = tf.compat.v1.wrap_function(graph, tf.nest.flatten(layout))
    with tf.init_scope():
        values = [_sample(tensor, rng) for tensor in tf.nest.flatten((weights, given))]
        for probe in probes:
            if probe.inputs and not probe.agrees(traced, values, rng):
                name = (
                    "a custom gradient"
                    if probe.operation.type == "IdentityN"
                    else probe.operation.type
                )
                detail = f"the derivatives of {name} disagree with finite differences"
                raise vetting.no_derivative(network, probe.operation.name, detail)


class _Probe:
    """An operation's outputs and its gradient, as a function of its inputs and cotangents."""

    def __init__(self, operation: Operation, inputs: list[Tensor]) -> None:
        self.operation = operation
        outputs = [t for t in operation.outputs if t.consumers() and _is_number(t)]
        if (
            operation.type == "IdentityN"
        ):  # whose inputs are a function's results, then its arguments
            inputs = [
                t for t in inputs if not any(t is operation.inputs[o.value_index] for o in outputs)
            ]
        self.inputs = list({t.ref(): t for t in map(_dense, inputs) if _is_number(t)}.values())
        if operation.type in vetting.LOOPS:
            outputs += [
                consumer.outputs[0]
                for tensor in operation.outputs
                for consumer in _past_identities(tensor)
                if consumer.type == "TensorListStack"
            ]
        self.cotangents = [tf.ones_like(tf.stop_gradient(tensor)) + 0 for tensor in outputs]
        found = derivatives.training_gradients(outputs, self.inputs, self.cotangents)
        self.outputs = outputs + [tf.convert_to_tensor(g) for g in found if g is not None]

    def differentiate(self) -> None:
        self.directions = [tf.ones_like(tensor) + 0 for tensor in self.outputs]
        self.slopes = derivatives.pull_back(
            self.outputs, self.inputs + self.cotangents, self.directions
        )

    def agrees(self, traced: Any, values: list[Tensor], rng: np.random.Generator) -> bool:
        feeds, free = traced.graph.inputs[: len(values)], self.inputs + self.cotangents
        seen = traced.prune(feeds, [self.inputs, self.cotangents + self.directions])(*values)
        point = [tensor.numpy() for tensor in seen[0]]
        point += [rng.normal(size=t.shape).astype(t.dtype.as_numpy_dtype) for t in seen[1]]
        extra = free + self.directions
        kept = [index for index, feed in enumerate(feeds) if not any(feed is t for t in extra)]
        pruned = traced.prune([feeds[index] for index in kept] + extra, [self.outputs, self.slopes])

        def at(point: list[Any]) -> list[list[np.ndarray]]:
            found = pruned(*(values[index] for index in kept), *map(tf.constant, point))
            return [[np.asarray(tensor, float) for tensor in part] for part in found]

        outputs, slopes = at(point)
        if not all(np.isfinite(output).all() for output in outputs):
            return True  # the run itself will be reported as diverged
        for index, slope in enumerate(slopes):
            failures, base = 0, np.asarray(point[index])
            step = _STEP * (np.sqrt(np.mean(np.square(base))) or 1.0)
            for coordinate in rng.integers(base.size, size=_COORDINATES):
                moved = [base.copy(), base.copy()]
                moved[0].flat[coordinate] += step
                moved[1].flat[coordinate] -= step
                up, down = (at([*point[:index], m, *point[index + 1 :]])[0] for m in moved)
                span = float(moved[0].flat[coordinate]) - float(moved[1].flat[coordinate])
                triples = list(zip(up, down, point[len(free) :], strict=True))
                estimate = sum(np.sum((u - d) * v) for u, d, v in triples) / span
                rounding = np.sqrt(sum(np.sum((u * v)[u != d] ** 2) for u, d, v in triples))
                scale = abs(estimate) + np.sqrt(np.mean(slope**2))
                error = abs(estimate - slope.flat[coordinate])
                failures += not error <= _TOLERANCE * scale + 1e-6 * rounding / span
            if failures > _MAY_FAIL:
                return False
        return True


def _is_number(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating)


def _dense(tensor: Tensor) -> Tensor:
    """A loop takes its sequence as a list, which cannot be moved by a small step."""
    return tensor.op.inputs[0] if tensor.op.type == "TensorListFromTensor" else tensor


def _past_identities(tensor: Tensor) -> list[Operation]:
    found = []
    for consumer in tensor.consumers():
        found += (
            _past_identities(consumer.outputs[0]) if consumer.type == "Identity" else [consumer]
        )
    return found


def _sample(tensor: Tensor, rng: np.random.Generator) -> Tensor:
    """The tensor's value or, inside a graph, a stand-in that most layers and losses accept."""
    if not tf.is_symbolic_tensor(tensor):
        return tensor
    if tensor.dtype.is_floating:
        return tf.constant(rng.uniform(0.01, 0.2, tensor.shape), tensor.dtype)
    return tf.zeros(tensor.shape, tensor.dtype)
