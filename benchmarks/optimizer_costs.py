"""First calls, `rewind` and peak memory beside stock Keras, each in its own process (Linux)."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from optimizer_models import MODELS, OPTIMIZERS, STEPS, VARIANTS, batches_of, build, data, step_time

import keras_revopt as kr


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(size, name, variant):
    batch = MODELS[size][1]
    x, y = data(batch * STEPS)
    floor, start = peak_megabytes(), time.perf_counter()
    model = build(size, name, variant)
    model.fit(x[:batch], y[:batch], batch, verbose=0)
    cells = [f"{time.perf_counter() - start:.1f} s"]
    step = step_time(model, x, y)
    cells.append(f"{peak_megabytes() - floor:.0f} MB")
    if variant == "stock":
        return [*cells, "", "", ""]

    *earlier, last = batches_of(x, y, batch)
    earlier = earlier if variant == "history" else earlier[-3:]
    first, back = timed(kr.rewind, model, [last]), timed(kr.rewind, model, earlier) / len(earlier)
    memory = f"{peak_megabytes() - floor:.0f} MB"
    return [*cells, f"{first:.1f} s", f"{1e3 * back:.1f} ms ({back / step:.1f}x)", memory]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS)[:3], choices=MODELS)
    parser.add_argument("--optimizer", default="Adam", choices=OPTIMIZERS)
    arguments = parser.parse_args()
    kr.optimizers  # noqa: B018  Imports are not timed. Forking is safe until a tensor exists.
    print(
        "| Model | Optimizer | Build, `compile`, first step | Peak memory | First `rewind` "
        "| A step of `rewind` (over its `fit` step) | Peak memory after |"
    )
    for size in arguments.models:
        for variant in VARIANTS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                cells = pool.submit(measure, size, arguments.optimizer, variant).result()
            print("|", " | ".join([size, variant, *cells]), "|", flush=True)
