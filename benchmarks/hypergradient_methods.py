"""One way to train, or to take the hypergradient of a schedule, measured in a process of its own.

Each method returns a function to time. `hypergradients.py` runs this file and prints the tables.
"""

import ctypes
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads


def ours(data, steps, optimizer, model="dense", through=None, **options):
    import tensorflow as tf

    import keras_revopt as kr

    model, parts, batch = workloads.build(model, optimizer, *data)
    training, validation = tf.nest.map_structure(tf.constant, parts)
    rates = tf.fill([steps], float(model.optimizer.learning_rate))
    trainer = kr.UnrolledTrainer(model, steps, batch, shuffle=False, **options)

    values = {"learning_rate": rates}

    def run(training=training):
        result = trainer.hypergradients(training, validation, values)
        gradient = result.gradients["learning_rate"].numpy()
        per_weight = result.bytes_kept / model.count_params()
        return {"gradient": gradient.tolist(), "strategy": result.strategy, "kept": per_weight}

    if through == "a Dataset":
        return lambda: run(tf.data.Dataset.from_tensor_slices(training).batch(batch))
    if through == "descend":
        return lambda: {
            "loss": kr.descend(trainer, training, validation, values, 1, verbose=0).loss
        }
    if through == "a tf.function":
        function = tf.function(lambda *data: trainer.hypergradients(*data).gradients)
        return lambda: {"size": len(function(training, validation, values)["learning_rate"])}
    if through == "a SavedModel":
        with tempfile.TemporaryDirectory() as folder:
            trainer.export(folder, training, validation, values)
            loaded = tf.saved_model.load(folder)
        inputs = dict(zip(["x", "y", "x_val", "y_val"], training + validation, strict=True))
        return lambda: {"size": len(loaded.signatures["hypergradients"](**inputs, **values))}
    return run


def bare(data, steps, optimizer, model="dense"):
    """Training alone, compiled by XLA: the whole loop, or each step where that is faster."""
    import tensorflow as tf

    whole = model != "convolutional"
    model, ((x, y), _), batch = workloads.build(model, optimizer, *data)
    model.optimizer.build(model.trainable_variables)
    x, y = tf.constant(x), tf.constant(y)

    @tf.function(jit_compile=True)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    @tf.function(jit_compile=whole)
    def train(x, y):
        for index in tf.range(steps):
            rows = index * batch % len(x) + tf.range(batch)
            step(tf.gather(x, rows), tf.gather(y, rows))
        return model.optimizer.iterations + 0

    return lambda: {"steps": int(train(x, y))}


def fit(data, steps, optimizer, model="dense"):
    model, ((x, y), _), batch = workloads.build(model, optimizer, *data)
    rows = np.arange(steps * batch) % len(x)
    x, y = x[rows], y[rows]
    return lambda: model.fit(x, y, batch, verbose=0, shuffle=False).params


def jax(data, steps, optimizer, loop="scan", snapshots=None, dtype="float32"):
    """`loop` is "plain" (training alone), "scan", "checkpoint" or "equinox"."""
    import jax
    from jax import numpy as jnp

    jax.config.update("jax_enable_x64", dtype == "float64")
    parts = workloads.split(jnp.asarray(data[0], dtype), jnp.asarray(data[1]))
    start = [jnp.asarray(weight, dtype) for weight in workloads.initial_weights()]

    def loss(weights, x, y):
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            x = jnp.tanh(x @ kernel + bias)
        scores = jax.nn.log_softmax(x @ weights[-2] + weights[-1])
        return -jnp.take_along_axis(scores, y[:, None], 1).mean()

    def update(weight, slots, gradient, rate, count):
        if optimizer == "momentum":
            velocity = 0.9 * slots[0] - rate * gradient
            return weight + velocity, (velocity,)
        mean, square = 0.9 * slots[0] + 0.1 * gradient, 0.999 * slots[1] + 0.001 * gradient**2
        rate *= jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        return weight - rate * mean / (jnp.sqrt(square + 1e-32) + 1e-7), (mean, square)

    def validated(rates, start, training, validation):
        def step(state, now):
            first = now[0] * workloads.BATCH % len(training[0])
            batch = [
                jax.lax.dynamic_slice_in_dim(part, first, workloads.BATCH) for part in training
            ]
            gradients = jax.grad(loss)([weight for weight, _ in state], *batch)
            pairs = zip(state, gradients, strict=True)
            return [update(*own, g, now[1], (now[0] + 1).astype(dtype)) for own, g in pairs], None

        state = [(w, (jnp.zeros_like(w),) * (1 if optimizer == "momentum" else 2)) for w in start]
        schedule = (jnp.arange(steps), rates)
        if loop == "equinox":
            state, _ = scan(step, state, schedule, kind="checkpointed", checkpoints=snapshots)
        else:
            body = jax.checkpoint(step) if loop == "checkpoint" else step
            state, _ = jax.lax.scan(body, state, schedule)
        return loss([weight for weight, _ in state], *validation)

    if loop == "equinox":
        from equinox.internal import scan
    function = jax.jit(validated if loop == "plain" else jax.grad(validated))
    rates = jnp.full(steps, workloads.RATES[optimizer], dtype)
    return lambda: {"gradient": np.asarray(function(rates, start, *parts)).tolist()}


def torchopt(data, steps, optimizer):
    import torch
    import torchopt
    from torch.nn.functional import cross_entropy

    (x, y), validation = workloads.split(torch.tensor(data[0]), torch.tensor(data[1]).long())

    def loss(weights, x, y):
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            x = torch.tanh(x @ kernel + bias)
        return cross_entropy(x @ weights[-2] + weights[-1], y)

    def run():
        rates = torch.full([steps], workloads.RATES[optimizer], requires_grad=True)
        weights = [torch.tensor(w, requires_grad=True) for w in workloads.initial_weights()]
        # The rate goes inside the velocity, as in Keras.
        momentum = torchopt.sgd(1.0, momentum=0.9, moment_requires_grad=True)
        state = momentum.init(weights)
        for index, rate in enumerate(rates):
            rows = slice(first := index * workloads.BATCH % len(x), first + workloads.BATCH)
            scaled = rate * loss(weights, x[rows], y[rows])
            gradients = list(torch.autograd.grad(scaled, weights, create_graph=True))
            updates, state = momentum.update(gradients, state, inplace=False)
            weights = torchopt.apply_updates(weights, updates, inplace=False)
        return {"gradient": torch.autograd.grad(loss(weights, *validation), rates)[0].tolist()}

    return run


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(method, data, repeats=2, **options):
    """The first call, the best later one, and by how much those raise the resident memory."""
    run = globals()[method](workloads.mnist(data), **options)
    times, working, peak = [], 0.0, 0.0
    for _ in range(1 + repeats):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # which resets the high-water mark
        before, start = _megabytes("VmRSS"), time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        working, peak = _megabytes("VmHWM") - before, max(peak, _megabytes("VmHWM"))
    return {**result, "first": times[0], "time": min(times), "working": working, "peak": peak}


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
