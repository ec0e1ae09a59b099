"""The time, memory and accuracy of hypergradients, beside JAX, equinox and TorchOpt."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

WORKER = Path(__file__).with_name("hypergradient_methods.py")


def measure(label, base=None, **settings):
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    if options.memory:
        # Allocators that give memory straight back are slower, and show what is really in use.
        environment.update(TF_ENABLE_ONEDNN_OPTS="0", MALLOC_MMAP_THRESHOLD_="32768")
        settings["repeats"] = min(settings.get("repeats", 1), 1)
    settings = json.dumps({"data": options.data, "optimizer": "momentum", **settings})
    command = [sys.executable, WORKER, settings]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    found = json.loads(output.splitlines()[-1])
    if options.memory:
        line = f"{label:32} working {found['working']:7.1f} MB  peak {found['peak']:5.0f} MB"
    else:
        line = f"{label:32} first {found['first']:6.2f} s  warm {found['time']:6.2f} s"
        line += f"  {found['time'] / (base or found)['time']:5.2f} x training"
    if "strategy" in found:
        line += f"  {found['strategy']}, {found['kept']:.0f} bytes per weight kept"
    print(line, flush=True)
    return found


def peers():
    """1,000 steps of momentum on the dense net."""
    base = measure("bare compiled loop", method="bare", steps=1000)
    measure("keras-revopt", base, method="ours", steps=1000)
    for loop in ("scan", "checkpoint"):
        measure(f"JAX {loop}", base, method="jax", loop=loop, steps=1000)
    for count in (45, 12, 6):
        label = f"equinox, {count} snapshots"
        measure(label, base, method="jax", loop="equinox", snapshots=count, steps=1000, repeats=1)
    measure("TorchOpt", base, method="torchopt", steps=1000, repeats=1)


def accuracy():
    """The same, and with Adam, against JAX in float64."""
    for optimizer in ("momentum", "adam"):
        run = {"steps": 1000, "optimizer": optimizer}
        base = measure(f"bare compiled loop, {optimizer}", method="bare", **run)
        found = measure("keras-revopt", base, method="ours", **run)
        exact = {"loop": "checkpoint", "dtype": "float64", "repeats": 0}
        expected = np.array(measure("JAX, float64", base, method="jax", **exact, **run)["gradient"])
        error = np.linalg.norm(found["gradient"] - expected) / np.linalg.norm(expected)
        print(f"relative error {error:.1e}; bit for bit: {found['strategy'] == 'reversible'}")


def lengths():
    """100 and 10,000 steps."""
    for steps in (100, 10_000):
        run = {"steps": steps, "repeats": 1}
        base = measure(f"bare compiled loop, {steps} steps", method="bare", **run)
        measure("keras-revopt", base, method="ours", **run)
        measure("JAX checkpoint", base, method="jax", loop="checkpoint", **run)
    measure("keras-revopt in 2 MB", base, method="ours", memory_budget=2_000_000, **run)


def interfaces():
    """1,000 steps through each other way in."""
    base = measure("bare compiled loop", method="bare", steps=1000)
    measure("JAX checkpoint", base, method="jax", loop="checkpoint", steps=1000)
    for way in ("descend", "a Dataset", "a tf.function", "a SavedModel"):
        measure(f"through {way}", base, method="ours", steps=1000, through=way)


def models():
    """A convolutional net with BatchNorm, an LSTM and a transformer."""
    for model, optimizer, steps in [
        ("convolutional", "momentum", 200),
        ("lstm", "adam", 600),
        ("transformer", "adam", 300),
    ]:
        run = {"model": model, "optimizer": optimizer, "steps": steps, "repeats": 1}
        plain = [measure(f"{model}, {method}", method=method, **run) for method in ("bare", "fit")]
        measure("keras-revopt", min(plain, key=lambda found: found["time"]), method="ours", **run)


def long():
    """100,000 steps in 400 bytes per weight."""
    base = measure("bare compiled loop", method="bare", steps=100_000, repeats=0)
    measure(
        "keras-revopt", base, method="ours", steps=100_000, repeats=0, memory_budget=400 * 44_860
    )


def large():
    """1,000 steps of 10 million weights."""
    run = {"model": "wide", "steps": 1000, "repeats": 0}
    measure(
        "keras-revopt", measure("bare compiled loop", method="bare", **run), method="ours", **run
    )


TABLES = {
    table.__name__: table for table in (peers, accuracy, lengths, interfaces, models, long, large)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {list(TABLES)}; by default all")
    parser.add_argument("--data", metavar="FILE.npz", help="arrays x and y, in place of MNIST")
    parser.add_argument("--memory", action="store_true", help="measure memory in place of time")
    options = parser.parse_args()
    for name in options.tables or TABLES:
        print(TABLES[name].__doc__)
        TABLES[name]()
