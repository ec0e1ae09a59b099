"""With real Keras models."""

import weakref

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from keras_revopt.tuner import overheads

X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
Y = X @ np.array([[1.0], [-2.0], [0.5]], "float32")
DATA = {"x": X, "y": Y, "validation_data": (X, Y)}


def build(hp):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    rate = hp.Float("rate", 1e-3, 0.3, sampling="log")
    model.compile(keras.optimizers.SGD(rate), "mse", metrics=["mae"], run_eagerly=True)
    return model


def make(directory, hypermodel=build, **arguments):
    arguments = {"max_trials": 2, "strategy": kr.strategies.Sobol(), **arguments}
    return kr.BayesianTuner(hypermodel, "val_loss", seed=0, directory=directory, **arguments)


def test_search_then_best_model_from_a_new_tuner(tmp_path, capsys):
    make(tmp_path).search(**DATA, epochs=3)
    printed = capsys.readouterr()
    assert "2/2" in printed.err and "best val_loss" in printed.err and not printed.out
    tuner = make(tmp_path)
    best = tuner.study.best()
    assert [step for step, _ in best.curve] == [1, 2, 3]
    assert best.metrics["val_loss"] == min(m["val_loss"] for _, m in best.curve)
    assert "val_mae" in best.metrics
    tuner.study.attach({"rate": 0.1}, {"val_loss": 0.0})  # It has no model.
    loss, _ = tuner.get_best_models()[0].evaluate(X, Y, verbose=0)
    assert loss == pytest.approx(best.metrics["val_loss"], rel=1e-5)
    assert tuner.get_best_hyperparameters()[0]["rate"] == 0.1


def test_a_stock_tuner_trains_with_the_oracle_and_logs_hparams(tmp_path, capsys):
    from tensorboard.plugins.hparams import metadata

    oracle = kr.BayesianOracle("val_loss", max_trials=1, strategy=kr.strategies.Sobol())
    tuner = keras_tuner.Tuner(oracle, build, directory=tmp_path)
    tuner.search(**DATA, callbacks=[keras.callbacks.TensorBoard(tmp_path / "logs")])
    tuner.results_summary()
    assert "Best val_loss So Far" in capsys.readouterr().out
    logged = [
        metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content)
        for path in (tmp_path / "logs/0/execution0").glob("events.*")
        for event in tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        for value in tf.compat.v1.Event.FromString(event).summary.value
        if value.tag == metadata.SESSION_START_INFO_TAG
    ]
    assert logged[0].hparams["rate"].number_value == oracle.study.best().parameters["rate"]


def test_tensorboard_takes_one_name_in_two_branches(tmp_path):
    def branching(hp):
        hp.Choice("kind", ["a", "b"])
        for kind in "ab":
            hp.Int("size", 1, 2, parent_name="kind", parent_values=[kind])
        return build(hp)

    tuner = make(tmp_path, branching, max_trials=1)
    tuner.search(**DATA, verbose=0, callbacks=[keras.callbacks.TensorBoard(tmp_path / "logs")])
    (events,) = (tmp_path / "logs/0/execution0").glob("events.*")
    assert b"size" in events.read_bytes()


def test_executions_give_a_standard_error(tmp_path, capsys):
    results = iter([1.0, 2.0, 6.0])

    class Noisy(keras_tuner.HyperModel):
        def build(self, hp):
            return build(hp)

        def fit(self, hp, model, callbacks):
            return next(results)

    tuner = make(tmp_path, Noisy(), max_trials=1, executions_per_trial=3)
    tuner.search()
    (trial,) = tuner.study.trials
    assert trial.metrics == {"val_loss": 3.0}
    assert trial.standard_errors["val_loss"] == pytest.approx(np.std([1, 2, 6], ddof=1) / 3**0.5)


def test_a_subclass_may_fit_several_times_and_return_a_metric_of_its_own(tmp_path):
    class Folds(kr.BayesianTuner):
        def run_trial(self, trial, **kwargs):
            run = super().run_trial
            fits = [run(trial, X[fold::2], Y[fold::2], **kwargs)[0] for fold in (0, 1)]
            return {"val_loss": max(fit.history["loss"][0] for fit in fits)}

    tuner = Folds(build, "val_loss", 1, directory=tmp_path, strategy=kr.strategies.Sobol())
    tuner.search(verbose=0)
    (trial,) = tuner.study.trials
    assert trial.status == "completed" and not trial.standard_errors


def test_an_objective_that_is_not_logged_ends_the_search_at_once(tmp_path):
    tuner = make(tmp_path)
    with pytest.raises(ValueError, match=r"one of \['loss', 'mae'\]"):
        tuner.search(X, Y, verbose=0)
    assert [trial.status for trial in tuner.study.trials] == ["running"]


def test_a_hopeless_trial_is_stopped_and_never_best(tmp_path, capsys):
    class StopsTheSecond(kr.strategies.Sobol):
        def should_stop(self, request, trial):
            return trial.number == 1 and len(trial.curve) == 2

    tuner = make(tmp_path, strategy=StopsTheSecond(), early_stopping=True)
    tuner.search(**DATA, epochs=3, verbose=0)
    assert capsys.readouterr() == ("", "")
    assert [(t.status, len(t.curve)) for t in tuner.study.trials] == [
        ("completed", 3),
        ("stopped", 2),
    ]
    assert [trial.trial_id for trial in tuner.oracle.get_best_trials(2)] == ["0"]


def test_a_subclass_keeps_its_state_and_gets_the_new_space(tmp_path):
    class Counting(kr.BayesianTuner):
        runs = 0

        def run_trial(self, trial, **kwargs):
            self.runs += 1
            return trial.hyperparameters["x"]

        def get_state(self):
            return {"runs": self.runs}

        def set_state(self, state):
            self.runs = state["runs"]

    for low, trials in ((0, 2), (10, 4)):
        tuner = Counting(
            lambda hp, low=low: hp.Int("x", low, low + 5),
            max_trials=trials,
            directory=tmp_path,
            strategy=kr.strategies.Sobol(),
            beta=2.6,
        )
        tuner.search(verbose=0)
    assert tuner.runs == 4
    assert [t.parameters["x"] >= 10 for t in tuner.study.trials] == [False, False, True, True]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("small", [10**6, 1], ids=["kept in memory", "written each epoch"])
def test_the_best_epoch_of_all_executions_is_the_one_saved(tmp_path, monkeypatch, small):
    monkeypatch.setattr(overheads, "SMALL", small)
    losses = iter([3.0, 1.0, 2.0, 4.0, 1.5, 5.0])

    class Scripted(keras_tuner.HyperModel):
        def build(self, hp):
            return build(hp)

        def fit(self, hp, model, callbacks):
            for epoch, loss in zip(range(3), losses, strict=False):
                model.weights[1].assign([loss])
                for callback in callbacks:
                    callback.set_model(model)
                    callback.on_epoch_end(epoch, {"val_loss": loss})
            return 1.0

    tuner = make(tmp_path, Scripted(), max_trials=1, executions_per_trial=2)
    tuner.search()
    assert tuner.get_best_models()[0].get_weights()[1] == [1.0]


def test_earlier_models_are_freed_and_new_ones_raise_no_retracing_warning(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(overheads, "SMALL", 1)
    models, alive = weakref.WeakSet(), []

    def counting(hp):
        alive.append(len(models))
        models.add(model := build(hp))
        model.run_eagerly = False
        return model

    make(tmp_path, counting, max_trials=4).search(**DATA, verbose=0)
    assert alive[-3:] == [0, 0, 0] and "retracing" not in caplog.text


def test_an_oversized_model_fails_its_trial(tmp_path):
    with pytest.raises(RuntimeError, match="has 4 weights"):
        make(tmp_path, max_model_size=3).search(**DATA, verbose=0)


def test_it_trains_under_a_distribution_strategy(mirrored, tmp_path):
    def graph_mode(hp):
        model = build(hp)
        model.run_eagerly = False
        return model

    tuner = make(tmp_path, graph_mode, max_trials=1, distribution_strategy=mirrored)
    tuner.search(**DATA, verbose=0)
    (model,) = tuner.get_best_models()
    kernel, bias = model.get_weights()
    assert model.distribute_strategy is mirrored
    loss = np.mean((X @ kernel + bias - Y) ** 2)
    assert tuner.study.best().metrics["val_loss"] == pytest.approx(loss, rel=1e-4)
