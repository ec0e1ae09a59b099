"""A trainer as a SavedModel."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from keras_revopt.unroll.batches import PARTS, unpack
from keras_revopt.unroll.program import Tensor
from keras_revopt.unroll.unrolling import only_tape

if TYPE_CHECKING:
    from keras_revopt.unroll.trainer import UnrolledTrainer


def write(
    trainer: "UnrolledTrainer",
    path: str | os.PathLike[str],
    training_data: Any,
    validation_data: Any,
    hyperparameters: Mapping[str, Any],
) -> None:
    data = [unpack(training_data, "training_data"), unpack(validation_data, "validation_data")]
    if any(isinstance(parts[0], tf.data.Dataset) for parts in data):
        raise ValueError(
            "An exported trainer takes its data as tensors. Received: a tf.data.Dataset. "
            "Pass arrays of the shapes that it will be called with."
        )
    unrolling = trainer._current()
    training, validation = map(unrolling.checked, data)
    given = unrolling.as_tensors(hyperparameters, training[0])
    parts = {
        **dict(zip(PARTS, training, strict=True)),
        **dict(zip([f"{name}_val" for name in PARTS], validation, strict=True)),
    }
    inputs = {**{name: part for name, part in parts.items() if part is not None}, **given}
    any_length = _by_name({n: inputs[n] for n in parts if n.endswith("_val") and n in inputs})
    specs = [
        tf.TensorSpec([None, *t.shape[1:]] if name in any_length else t.shape, t.dtype, name)
        for name, t in _by_name(inputs).items()
    ]

    def unflattened(flat: tuple) -> tuple[tuple, tuple, dict[str, Any]]:
        values = tf.nest.pack_sequence_as(inputs, flat)
        training, validation = (tuple(values.get(n + end) for n in PARTS) for end in ("", "_val"))
        return training, validation, {name: values[name] for name in given}

    def loss(*flat: Tensor) -> dict[str, Tensor]:
        (x, y, sample_weight), validation, values = unflattened(flat)
        with only_tape():  # so that nothing is kept
            state = trainer.train(x, y, values, sample_weight)
            value = trainer.evaluate(state, *validation)
        _drop_custom_gradients()
        return {"loss": value, "diverged_at": state.diverged_at}

    def hypergradients(*flat: Tensor) -> dict[str, Tensor]:
        result = trainer.hypergradients(*unflattened(flat))
        _drop_custom_gradients()
        return {
            "loss": result.loss,
            "diverged_at": result.diverged_at,
            **_by_name(result.gradients),
        }

    archive = keras.export.ExportArchive()
    archive.track(trainer.model)
    for signature in (hypergradients, loss):
        function = tf.function(signature, input_signature=specs, autograph=False)
        function.get_concrete_function()
        archive.add_endpoint(signature.__name__, function)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    archive.write_out(os.fspath(path), options, verbose=False)


def _drop_custom_gradients() -> None:
    """They have done their work, and TensorFlow would warn of each at every load."""
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if "_gradient_op_type" in operation.node_def.attr:
            operation._clear_attr("_gradient_op_type")


def _by_name(nest: dict[str, Any]) -> dict[str, Tensor]:
    """Flat, in `tf.nest`'s order. The parts of a list or dictionary are `x_0`, `x_image`, ..."""
    named = {}
    for name in sorted(nest):
        for path, tensor in keras.tree.flatten_with_path(nest[name]):
            named["_".join(map(str, [name, *path]))] = tensor
    return named
