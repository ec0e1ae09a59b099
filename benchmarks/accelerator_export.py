"""Writes the compiled programs as StableHLO, with inputs and the CPU's results, to a folder.

`accelerator_run.py` runs them on a machine that has JAX and needs no TensorFlow.
"""

import argparse
import hashlib
import json
from pathlib import Path

import numpy as np
import tensorflow as tf
import workloads

import keras_revopt as kr
from keras_revopt.acquisition.examples import compiled_programs
from keras_revopt.surrogates.backend import full_float32
from keras_revopt.unroll import program, vetting

RUNS = {
    "dense-momentum": ("dense", "momentum", 1000),
    "dense-adam": ("dense", "adam", 1000),
    "convolutional": ("convolutional", "momentum", 60),
    "lstm": ("lstm", "adam", 60),
    "transformer": ("transformer", "adam", 60),
}
arrays = {}


def kept(tensors):
    """The names under which the tensors are saved, each once."""
    names = []
    for array in map(np.asarray, tf.nest.flatten(tensors)):
        content = array.tobytes()
        name = hashlib.sha256(content + array.dtype.str.encode()).hexdigest()[:16]
        arrays[name] = array.ravel()
        names.append([name, array.shape])
    return names


def lowered(function, arguments):
    return function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")


def trainer_programs(data, model, optimizer, steps):
    """Watches one real run, to see what each pass starts from."""
    calls, call = {}, program.Program.__call__

    def watching(self, *arguments):
        if tf.executing_eagerly():
            calls.setdefault(self._function.__name__, []).append((self, arguments))
        return call(self, *arguments)

    model, parts, batch = workloads.build(model, optimizer, *data)
    rates = {"learning_rate": tf.fill([steps], float(model.optimizer.learning_rate))}
    trainer = kr.UnrolledTrainer(model, steps, batch, shuffle=False, strategy="reversible")
    program.Program.__call__ = watching
    try:
        result = trainer.hypergradients(*parts, rates)
    finally:
        program.Program.__call__ = call
    assert result.strategy == "reversible"
    advance, (state, *shared, first, limit) = next(
        found for found in calls["_advance"] if found[1][-1] == steps
    )
    retreat, back = next(found for found in calls["_retreat"] if found[1][-1] == steps)
    forward = (state, *shared, first, limit)
    return {
        "advance": lowered(advance.function(*forward), tf.nest.flatten(forward)),
        "retreat": lowered(retreat.function(*back), tf.nest.flatten(back)),
        "steps": steps,
        "registers": len(tf.nest.flatten(state.registers)),
        "state": kept(state),
        "shared": kept(shared),
        "adjoint": kept(back[2]),
        "expected": kept(result.gradients),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", metavar="FILE.npz", help="arrays x and y, in place of MNIST")
    options = parser.parse_args()
    data = workloads.mnist(options.data)
    # An accelerator compiles whole loops, convolutions included.
    vetting._CONVOLUTIONS.clear()
    found = {"trainer": {name: trainer_programs(data, *run) for name, run in RUNS.items()}}
    for trials in (128, 1024):
        for dtype in ("float64", "float32"):
            for name, (function, arguments) in compiled_programs(trials, 6, dtype).items():
                with full_float32:
                    found.setdefault("search", {})[f"{name} {trials} {dtype}"] = {
                        "program": lowered(function, arguments),
                        "arguments": kept(arguments),
                        "expected": kept(function(*arguments)),
                    }
    options.folder.mkdir(parents=True, exist_ok=True)
    (options.folder / "programs.json").write_text(json.dumps(found))
    np.savez_compressed(options.folder / "arrays.npz", **arrays)


if __name__ == "__main__":
    main()
