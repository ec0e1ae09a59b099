import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from keras_revopt.unroll.walk import Walk
from tests.unroll.references import check_against_fit, regression, small_net

DATA, VALIDATION = regression(), regression(seed=1)
START = {"learning_rate": np.full(30, 0.002), "momentum": 0.5}


@pytest.fixture(scope="module")
def trainer():
    return kr.UnrolledTrainer(small_net(), 30, 8, shuffle=False)


def descend(trainer, steps, start=START, **options):
    return kr.descend(trainer, DATA, VALIDATION, start, steps, **{"verbose": 0, **options})


def test_a_learned_schedule_trains_the_same_in_fit_and_survives_saving(trainer, tmp_path, capsys):
    descent = descend(trainer, 15, optimizer=keras.optimizers.Adam(0.3), verbose=1)
    assert "15/15" in capsys.readouterr().err
    assert descent.loss == min(entry["loss"] for entry in descent.history)
    assert descent.loss < 0.6 * descent.history[0]["loss"]
    momentum = float(descent.hyperparameters["momentum"])
    small_net(kr.optimizers.SGD(descent.schedule(), momentum)).save(tmp_path / "model.keras")
    check_against_fit(keras.saving.load_model(tmp_path / "model.keras"), descent.state, DATA, 8, 10)


def test_resuming_repeats_an_unbroken_descent(trainer, tmp_path):
    whole, half = (
        descend(trainer, 6, reseed=True),
        descend(trainer, 3, reseed=True, directory=tmp_path),
    )
    assert descend(trainer, 6, reseed=True, resume=half).history == whole.history
    assert descend(trainer, 6, reseed=True, directory=tmp_path).history == whole.history
    again = descend(trainer, 6, reseed=True, directory=tmp_path)
    assert float(trainer.evaluate(again.state, *VALIDATION)) == whole.loss
    with pytest.raises(ValueError, match="arguments that started it"):
        descend(trainer, 6, {**START, "momentum": 0.6}, reseed=True, directory=tmp_path)
    with pytest.raises(ValueError, match="arguments that started it"):
        kr.descend(trainer, VALIDATION, DATA, START, 6, reseed=True, directory=tmp_path)


def test_a_stored_descent_of_format_1_resumes(trainer, tmp_path):
    shutil.copy(Path(__file__).with_name("descent-format-1.npz"), tmp_path / "descent.npz")
    losses = [
        [entry["loss"] for entry in descend(trainer, 5, directory=directory).history]
        for directory in (tmp_path, None)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_a_damaged_file_is_named_and_kept(trainer, tmp_path):
    (tmp_path / "descent.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(ValueError, match="damaged"):
        descend(trainer, 2, directory=tmp_path)
    assert (tmp_path / "descent.npz").read_bytes().endswith(b"short")


def test_it_backs_off_from_a_start_and_from_a_step_that_diverge(trainer):
    hot = descend(trainer, 8, {**START, "learning_rate": np.full(30, 20.0)})
    assert hot.history[0]["status"] == "diverged" and hot.loss < 0.5
    reckless = descend(trainer, 8, optimizer=keras.optimizers.Adam(8.0))
    assert reckless.history[1]["status"] != "sound"
    assert reckless.loss < reckless.history[0]["loss"]


def test_a_gradient_that_jumps_is_not_followed():
    walk, everywhere = Walk("", np.zeros(1)), np.ones(1, bool)
    statuses = [walk.judge(1.0, np.array([size]), everywhere) for size in (1e4, 0.1, 0.3, 50.0)]
    assert statuses == ["chaotic", "sound", "sound", "chaotic"]


def test_a_transform_makes_a_schedule_from_one_number(trainer):
    def ramp(values):
        return {"learning_rate": values["peak"] * tf.linspace(1.0, 0.0, 30), "momentum": 0.5}

    descent = descend(trainer, 4, {"peak": 0.01}, transform=ramp)
    assert descent.schedule().rates[0] == pytest.approx(descent.hyperparameters["peak"])
    assert descent.hyperparameters["peak"] > 0.012


def test_a_start_outside_its_coordinates_is_refused(trainer):
    with pytest.raises(ValueError, match="'momentum' must start between 0 and 1"):
        descend(trainer, 2, {"momentum": 0.0})
