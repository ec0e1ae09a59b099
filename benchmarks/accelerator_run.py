"""Runs what `accelerator_export.py` wrote with JAX's client, beside JAX, equinox and BoTorch."""

import argparse
import json
import os
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypergradient_methods
import jax
import numpy as np
import workloads
from jax._src import compiler
from jax._src.lib import xla_client


def compiled(text):
    device = jax.devices()[0]
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    return device.client.compile_and_load(text, xla_client.DeviceList((device,)), options).execute


def seconds(function, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return min(times)


def distance(found, expected):
    return np.linalg.norm(np.ravel(found) - np.ravel(expected)) / np.linalg.norm(expected)


def trainer(name, saved, load):
    advance, retreat = compiled(saved["advance"]), compiled(saved["retreat"])
    start, shared, seed = (load(saved[part]) for part in ("state", "shared", "adjoint"))
    zero, steps = (jax.device_put(np.int32(step)) for step in (0, saved["steps"]))

    def run():
        state, adjoint, first, records = start, seed, zero, []
        while int(first) < saved["steps"]:
            *outputs, last = advance([*state, *shared, first, steps])
            state = outputs[: len(start)]
            records.append((outputs[len(start) :], first, last))
            first = last
        for planes, first, last in reversed(records):
            outputs = retreat([*state, *planes, *adjoint, *shared, first, last])
            state, adjoint = outputs[: len(start)], outputs[len(start) :]
        return state, adjoint[-1]

    state, gradient = run()
    exact = all(np.array_equal(state[i], start[i]) for i in range(saved["registers"]))
    error = distance(gradient, load(saved["expected"])[0])
    print(
        f"{name:16} {saved['steps']:5} steps {seconds(run):7.3f} s  bit for bit: {exact}  "
        f"distance from the CPU's hypergradient {error:.0e}"
    )


def botorch_programs(trials):
    import torch
    from botorch.acquisition.logei import qLogNoisyExpectedImprovement
    from botorch.models import SingleTaskGP
    from botorch.sampling import SobolQMCNormalSampler
    from gpytorch.mlls import ExactMarginalLogLikelihood

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.rand(trials, 6, dtype=torch.float64, device=device)
    y = torch.sin(4 * x).sum(1, keepdim=True) + 0.1 * torch.randn_like(x[:, :1])
    model, fixed = SingleTaskGP(x, y), SingleTaskGP(x, y).eval()
    evidence = ExactMarginalLogLikelihood(model.likelihood, model)
    sampler, best = SobolQMCNormalSampler(torch.Size([128])), y[:, 0].argsort()[-32:]
    score = qLogNoisyExpectedImprovement(fixed, x[best], sampler, prune_baseline=False)
    candidates = torch.rand(16, 1, 6, dtype=torch.float64, device=device, requires_grad=True)

    def likelihood():
        value = evidence(model(*model.train_inputs), model.train_targets)
        return torch.autograd.grad(value, list(model.parameters()))[0].tolist()

    def acquisition():
        return torch.autograd.grad(score(candidates).sum(), candidates)[0].tolist()

    return {"likelihood": likelihood, "acquisition": acquisition}


def search(name, saved, load):
    program, arguments = compiled(saved["program"]), load(saved["arguments"])
    error = max(map(distance, program(arguments), load(saved["expected"])))
    kind, trials, _ = name.split()
    ours = seconds(lambda: np.asarray(program(arguments)[1]), 30)
    theirs = seconds(botorch_programs(int(trials))[kind], 30)
    print(
        f"{name:26} {ours * 1000:6.2f} ms  BoTorch in float64 {theirs * 1000:6.2f} ms  "
        f"distance from the CPU's {error:.0e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", metavar="FILE.npz", required=True, help="MNIST's x and y")
    options = parser.parse_args()
    saved = json.loads((options.folder / "programs.json").read_text())
    arrays = dict(np.load(options.folder / "arrays.npz"))
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)

    def load(names):
        return [jax.device_put(arrays[name].reshape(shape)) for name, shape in names]

    data = workloads.mnist(options.data)
    for optimizer in ("momentum", "adam"):
        for loop in ("plain", "scan", "checkpoint", "equinox"):
            run = hypergradient_methods.jax(data, 1000, optimizer, loop, snapshots=6)
            print(f"JAX {loop:12} {optimizer:9} 1000 steps {seconds(run):7.3f} s")
    jax.config.update("jax_enable_x64", True)
    for name, programs in saved["trainer"].items():
        trainer(name, programs, load)
    for name, programs in saved["search"].items():
        search(name, programs, load)


if __name__ == "__main__":
    main()
