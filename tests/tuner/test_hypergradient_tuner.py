import math
import random

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from tests.tuner import regression
from tests.tuner.regression import DATA, X_VAL, X, Y, build, check, check_best_model, make, training


def search(*args, **kwargs):
    tuner = make(*args, **kwargs)
    tuner.search(**DATA)
    return tuner


@pytest.mark.filterwarnings("error::UserWarning")
def test_losses_derivatives_and_models_are_right(tmp_path, capsys):
    tuner = make(tmp_path, max_trials=5, strategy=None)
    tuner.search(**DATA, callbacks=[keras.callbacks.TensorBoard(tmp_path / "logs")])
    assert capsys.readouterr() == ("", "")
    for trial in tuner.study.trials:
        check(trial)
    model = check_best_model(make(tmp_path))
    model.save(tmp_path / "best.keras")
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    served = exported.serve(X_VAL)
    np.testing.assert_allclose(served, keras.saving.load_model(tmp_path / "best.keras")(X_VAL))
    (events,) = (tmp_path / "logs/0/execution0").glob("events.*")
    assert b"_hparams_/session_start_info" in events.read_bytes()
    assert b"val_loss" in events.read_bytes()


def test_an_architecture_is_traced_once_and_a_resumed_search_is_the_same(tmp_path):
    traces = []

    def choosing(hp):
        return build(hp, hp.Choice("initializer", ["random_normal", "random_uniform"]))

    def penalty(weights, l2):
        traces.append(len(whole.study.trials) - 1)
        return regression.penalty(weights, l2)

    whole = make(tmp_path / "a", choosing, max_trials=6, penalty=penalty)
    random.seed(1)
    whole.search(**DATA)
    assert random.random() == random.Random(1).random()
    kinds = [trial.parameters["initializer"] for trial in whole.study.trials]
    assert set(traces) == {kinds.index(kind) for kind in kinds} and len(set(kinds)) == 2

    head = kr.Study(
        whole.study.space.declarations(), {"val_loss": "min"}, directory=tmp_path / "b/p"
    )
    head.restore(whole.study.trials[:5])
    assert search(tmp_path / "b", choosing, max_trials=6).study.trials == whole.study.trials


def test_a_float_that_also_goes_another_way_reports_no_derivative(tmp_path, caplog):
    def regularized(hp):
        model = build(hp)
        model.layers[0].kernel.regularizer = keras.regularizers.L2(hp.Float("l2", 0.0, 0.5) / 2)
        return model

    def leaky(hp, weights, steps):
        settings = training(hp, weights, steps)
        scale = (hp["scale"] + float(hp["scale"])) / 2
        return settings | {"l2": hp["l2"] / 2, "initial_weights": [scale * w for w in weights]}

    for trial in search(tmp_path, regularized, leaky).study.trials:
        check(trial, ["rate"])
    assert caplog.text.count("'l2' is searched without a derivative, since the model") == 1
    assert caplog.text.count("'scale' is searched without a derivative, since `training`") == 1


def test_trials_leave_shared_layers_alone_and_name_their_metrics_alike(tmp_path, caplog):
    base = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")

    def on_base(hp):
        model = keras.Sequential([keras.Input([3]), base])
        optimizer = keras.optimizers.SGD(hp.Float("unused", 0.1, 0.2), momentum=0.5)
        model.compile(optimizer, "mse", metrics=[keras.metrics.AUC()])
        return model

    tuner = search(tmp_path, on_base)
    for trial in tuner.study.trials:
        check(trial)
        assert set(trial.metrics) == {"val_loss", "val_auc"}
    assert caplog.text.count("'unused' is searched without a derivative") == 1


def test_floats_that_are_not_searched_as_continuous_report_none(tmp_path):
    hp = keras_tuner.HyperParameters()
    hp.Float("rate", 0.01, 0.05)
    hp.Float("l2", 0.0, 0.5, step=0.25)
    tuner = search(tmp_path, hyperparameters=hp, tune_new_entries=False, max_trials=1)
    (trial,) = tuner.study.trials
    trial.parameters["scale"] = -1.0  # its default
    check(trial, ["rate"])


def test_refined_values_lower_the_loss_and_are_kept(tmp_path):
    def constant(hp, weights, steps):
        return training(hp, weights, steps) | {"learning_rate": hp["rate"]}

    search(tmp_path, training=constant, refine=["learning_rate"], refine_steps=4)
    tuner = make(tmp_path, training=constant, refine=["learning_rate"])
    for trial in tuner.study.trials:
        rates, at = trial.extras["refined"]["learning_rate"], trial.parameters
        loss = trial.metrics["val_loss"]
        assert loss == pytest.approx(regression.loss_of(**at, rates=rates), rel=1e-4)
        assert loss < 0.999 * regression.loss_of(**at, rates=[at["rate"]] * 6)
        assert len(set(rates)) > 1 and not trial.gradients
    settings, best = tuner.get_best_training(), tuner.study.best()
    assert list(settings["learning_rate"]) == best.extras["refined"]["learning_rate"]
    assert float(settings["l2"]) == pytest.approx(best.parameters["l2"])
    check_best_model(tuner)


@pytest.mark.parametrize("refine", [(), "learning_rate"])
def test_a_diverged_trial_fails_and_the_search_goes_on(tmp_path, refine):
    def wild(hp):
        return {"learning_rate": hp.Choice("rate", [0.1, 1e30])}

    tuner = search(tmp_path, training=wild, penalty=None, refine=refine, refine_steps=1)
    outcomes = {trial.parameters["rate"]: trial.message for trial in tuner.study.trials}
    assert outcomes == {0.1: None, 1e30: "val_loss was nan"}


def test_executions_datasets_and_a_tuned_length(tmp_path):
    def by_scale(hp, weights):
        starts.append(float(weights[0][0, 0]))
        return {"learning_rate": hp.Float("rate", 0.01, 0.02)}

    starts, batches = [], tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    tuner = make(
        tmp_path,
        lambda hp: build(hp, "random_normal"),
        by_scale,
        epochs=lambda hp: hp.Int("epochs", 2, 3),
        penalty=None,
        max_trials=1,
        executions_per_trial=2,
    )
    tuner.search(batches, validation_data=batches, verbose=0)
    (trial,) = tuner.study.trials
    assert trial.extras["run"]["steps"] == 2 * trial.parameters["epochs"]
    assert len(set(starts)) == trial.extras["executions"] == 2
    assert trial.standard_errors["val_loss"] > 0 > trial.gradients["val_loss"]["rate"]


def test_a_distribution_strategy_and_a_validation_split(mirrored, tmp_path):
    tuner = make(tmp_path, distribution_strategy=mirrored, epochs=None)
    x, y = np.r_[X, X_VAL], np.r_[Y, regression.Y_VAL]
    tuner.search(x, y, validation_split=0.5, steps=6, verbose=0)
    for trial in tuner.study.trials:
        check(trial)
    assert check_best_model(tuner).distribute_strategy is mirrored


def test_a_schedule_that_takes_one_step_at_a_time_is_followed(tmp_path):
    def warming(hp):
        rate = hp.Float("rate", 0.01, 0.1)
        return {"learning_rate": keras.optimizers.schedules.CosineDecay(0.0, 4, 0.0, "c", rate, 2)}

    (trial,) = search(tmp_path, training=warming, penalty=None, max_trials=1).study.trials
    shape = np.array([0, 0.5, *((1 + math.cos(math.pi * k / 4)) / 2 for k in range(4))])
    below, above = (
        regression.loss_of(None, 1.0, 0.0, shape * (trial.parameters["rate"] + d))
        for d in (-1e-6, 1e-6)
    )
    assert trial.gradients["val_loss"]["rate"] == pytest.approx((above - below) / 2e-6, rel=1e-3)


class WithFit(keras_tuner.HyperModel):
    def fit(self, hp, model, x, y, **kwargs):
        return model.fit(2 * x, y, **kwargs)


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        ({"training": {"learning_rate": 0.1}}, {}, "must be a function of `hp`"),
        ({"training": lambda hp: 0.1}, {}, "must return a dictionary"),
        ({"training": lambda hp: {"rate": hp.Float("r", 0, 1)}}, {}, "Received: 'rate'"),
        ({"hypermodel": lambda hp: keras.Sequential([keras.layers.Dense(1)])}, {}, "must be built"),
        ({"hypermodel": WithFit()}, {}, "cannot follow WithFit.fit"),
        ({"objective": "val_mae"}, {}, "must be an objective"),
        ({"early_stopping": True}, {}, "cannot be stopped early"),
        ({"steps": 5}, {}, "either `steps` or `epochs`"),
        ({"epochs": None}, {}, "either `steps` or `epochs`"),
        ({"batch_size": 0}, {}, "`batch_size` must be"),
        ({"refine": ["momentum"]}, {}, "must return their starting values"),
        ({"refine": ["learning_rate"], "epochs": 60_000}, {}, "at most 100,000 refined"),
        ({}, {"validation_data": None}, "either `validation_data` or"),
        ({}, {"y": Y[:3]}, "same number of examples"),
        ({}, {"callbacks": [keras.callbacks.EarlyStopping()]}, "no callbacks but"),
    ],
)
def test_mistakes_get_clear_errors(tmp_path, arguments, given, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make(tmp_path, **arguments).search(**DATA | given)
