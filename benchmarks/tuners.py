"""Whole searches through both Tuners, beside keras-tuner's own.

    python benchmarks/tuners.py small usual large
    python benchmarks/tuners.py memory

Each search has a fresh process, so tracing, compiling and importing TensorFlow Probability count.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from keras_revopt.benchmarks.comparison import markdown

SIZES = {"small": (200, 4), "usual": (1_000, 20), "large": (10_000, 6)}  # examples, trials
TUNERS = ["BayesianOptimization", "BayesianTuner", "HypergradientTuner"]
EPOCHS, BATCH, FEATURES = 5, 50, 30


def examples(count, seed):
    """Five classes, as a fixed random network and some noise assign them."""
    teacher, random = np.random.default_rng(0), np.random.default_rng(seed)
    x = random.normal(size=(count, FEATURES)).astype("float32")
    scores = np.tanh(x @ teacher.normal(0, 0.3, (FEATURES, 16))) @ teacher.normal(size=(16, 5))
    return x, (scores + random.gumbel(size=scores.shape)).argmax(1)


def training(hp):
    return {
        "learning_rate": hp.Float("rate", 1e-4, 0.1, sampling="log"),
        "weight_decay": hp.Float("decay", 1e-3, 3.0, sampling="log"),
        "beta_1": hp.Float("beta_1", 0.5, 0.98),
    }


def network(hp, **settings):
    import keras

    units = hp.Choice("units", [32, 128])
    layers = [keras.layers.Dense(units, "gelu"), keras.layers.Dense(units, "gelu")]
    model = keras.Sequential([keras.Input([FEATURES]), *layers, keras.layers.Dense(5, "softmax")])
    optimizer = keras.optimizers.AdamW(**settings)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def search(name, count, trials):
    """The seconds, the best loss, and the peak memory in MB after each trial."""
    import keras_tuner

    import keras_revopt as kr

    peaks = []

    class Measured(getattr(keras_tuner, name, None) or getattr(kr, name)):
        def on_trial_end(self, trial):
            super().on_trial_end(trial)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)

    data, validation = examples(count, 1), examples(count // 4, 2)
    with tempfile.TemporaryDirectory() as directory:
        shared = {"objective": "val_loss", "max_trials": trials, "seed": 1, "directory": directory}
        began = time.perf_counter()
        if name == "HypergradientTuner":
            tuner = Measured(network, training, **shared)
        else:
            tuner = Measured(lambda hp: network(hp, **training(hp)), **shared)
        tuner.search(*data, validation_data=validation, epochs=EPOCHS, batch_size=BATCH, verbose=0)
        return time.perf_counter() - began, tuner.oracle.get_best_trials()[0].score, peaks


def in_fresh_process(*arguments):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["keras_tuner"])  # and with it TensorFlow, which all need
    with ProcessPoolExecutor(1, processes) as pool:
        return pool.submit(search, *arguments).result()


def speed(size, names):
    count, trials = SIZES[size]
    runs = {name: in_fresh_process(name, count, trials) for name in names}
    peer = runs[names[0]][0]
    return [
        [f"{trials} trials on {count:,} examples", name]
        + [f"{seconds:.1f}", f"{peer / seconds:.1f}", f"{peaks[-1]:.0f}", f"{loss:.3f}"]
        for name, (seconds, loss, peaks) in runs.items()
    ]


def memory(names):
    marks = range(10, 51, 10)
    peaks = {name: in_fresh_process(name, 1_000, 50)[2] for name in names}
    rows = [[name, *(f"{peaks[name][n - 1]:.0f}" for n in marks)] for name in names]
    print(markdown(["Peak MB after trial", *map(str, marks)], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=[*SIZES, "memory"])
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=TUNERS)
    options = parser.parse_args()
    rows = [row for part in options.parts if part in SIZES for row in speed(part, options.tuners)]
    if rows:
        print(markdown(["Search", "Tuner", "Seconds", "Speed-up", "Peak MB", "Best loss"], rows))
    if "memory" in options.parts:
        memory(options.tuners)
