"""The trainer as users meet it: tapes, errors, compiling and export."""

import re
import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import pandas
import pytest
import tensorflow as tf

import keras_revopt as kr
from keras_revopt.unroll import program, vetting
from keras_revopt.unroll.batches import Layout, Rows, as_arrays
from tests.unroll.references import check_against_fit, distance, flat, regression, small_net

DATA, VALIDATION = regression(), regression(seed=1)


@pytest.fixture(scope="module")
def trainer():
    model = small_net(middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)])
    return kr.UnrolledTrainer(model, 12, 8, strategy="reversible")


def test_a_hypergradient_matches_the_closed_form():
    # On y = w x with x = 1 and y = 0, each step multiplies w by 1 - 2 * rate.
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    model.compile("sgd", "mse")
    data, rates = (np.ones((4, 1)), np.zeros((4, 1))), np.array([0.1, 0.2, 0.05])
    result = kr.UnrolledTrainer(model, 3, 2).hypergradients(data, data, {"learning_rate": rates})
    loss = np.prod(1 - 2 * rates) ** 2
    np.testing.assert_allclose(result.loss, loss, rtol=1e-6)
    np.testing.assert_allclose(result.gradients["learning_rate"], -4 * loss / (1 - 2 * rates), 1e-6)


def test_a_tape_reaches_variables_and_the_model_stays_untouched(trainer):
    model, log_rate = trainer.model, tf.Variable(-3.0)
    before = flat(model.variables + model.optimizer.variables)
    with tf.GradientTape(persistent=True) as tape:
        state = trainer.train(*DATA, {"learning_rate": tf.exp(log_rate)})
        loss = trainer.evaluate(state, *VALIDATION)
    expected = trainer.hypergradients(DATA, VALIDATION, {"learning_rate": np.exp(-3)})
    for _ in range(2):
        found = tape.gradient(loss, log_rate)
        assert distance(found, expected.gradients["learning_rate"] * np.exp(-3)) < 1e-5
    np.testing.assert_array_equal(flat(model.variables + model.optimizer.variables), before)
    twin = keras.models.clone_model(model)
    twin.compile(loss="mse")
    state.apply_to(twin)
    np.testing.assert_allclose(twin.evaluate(*VALIDATION, 8, verbose=0), loss, rtol=1e-5)


def test_new_values_weights_and_data_trace_nothing(trainer, monkeypatch):
    trainer.hypergradients(DATA, VALIDATION, {"learning_rate": 0.05})
    monkeypatch.setattr(tf, "function", lambda *_, **__: pytest.fail("traced again"))
    other = trainer.hypergradients(VALIDATION, regression(50), {"learning_rate": 0.01}, seed=3)
    trainer.train(*DATA, {"learning_rate": 0.02}, initial_weights=other.state.weights)


def lowered(trainer):
    """The HLO of both passes, from shapes alone."""
    (runner,) = trainer._unrolling._runners.values()
    engine = runner.exact or runner.stored(runner.in_floats.chunk)
    for chunk in (engine.advance, engine.retreat):
        ((function, concrete),) = chunk._traces.values()
        yield function.experimental_get_compiler_ir(*program.specs_of(concrete.inputs))()


def test_the_compiled_loops_have_static_shapes_and_no_host_calls(trainer):
    fresh = kr.UnrolledTrainer(trainer.model, 12, 8, strategy="reversible")
    fresh.hypergradients(DATA, VALIDATION, {"learning_rate": 0.05})
    for text in lowered(fresh):
        assert " while(" in text
        assert not re.search(
            r"custom-call\(|infeed\(|outfeed\(| send\(| recv\(|\[[\d,]*(<=|\?)", text
        )


def test_auto_keeps_float64_off_a_tpu(monkeypatch):
    survey = vetting.survey
    monkeypatch.setattr(vetting, "survey", lambda *given: replace(survey(*given), device="TPU"))
    trainer = kr.UnrolledTrainer(small_net(), 200, 8, memory_budget=6000)
    assert trainer.hypergradients(DATA, VALIDATION, {"momentum": 0.9}).strategy == "checkpointed"
    assert not any("f64[" in text for text in lowered(trainer))


def test_xla_compiles_no_data_into_a_recurrent_program():
    # Lowering from shapes alone fails if TensorFlow wants any input as a constant.
    model = keras.Sequential([keras.Input((4, 1)), keras.layers.SimpleRNN(2)])
    model.compile("sgd", "mse")
    trainer, data = kr.UnrolledTrainer(model, 2, 8), (DATA[0][..., None], DATA[1])
    trainer.hypergradients(data, data, {"learning_rate": 0.1})
    assert all(text.count(" while(") > 2 for text in lowered(trainer))


def test_a_seed_fixes_the_run(trainer):
    runs = [flat(trainer.train(*DATA, {"learning_rate": 0.05}, seed=s).weights) for s in (1, 1, 2)]
    assert np.array_equal(runs[0], runs[1]) and not np.allclose(runs[0], runs[2])


def test_each_shuffled_epoch_takes_every_example_once_in_a_new_order():
    rows = Rows(Layout((1, None, None)), count=30, size=4, steps=15, shuffle=True)
    window = rows.window([tf.range(30)], tf.constant(0, tf.int64))
    taken = flat(
        [rows.use(window, tf.constant(step), lambda batch, _: batch) for step in range(15)]
    )
    assert sorted(taken[:30]) == sorted(taken[30:]) == list(range(30))
    assert not np.array_equal(taken[:30], taken[30:])


def test_a_tape_outside_a_tf_function_reaches_the_data():
    trainer = kr.UnrolledTrainer(small_net(), 4, 8, jit_compile=False)
    x = tf.constant(DATA[0])
    function = tf.function(lambda x: trainer.evaluate(trainer.train(x, DATA[1]), *VALIDATION))
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = function(x)
    expected = trainer.hypergradients(DATA, VALIDATION, {"x": x}).gradients["x"]
    assert distance(tape.gradient(loss, x), expected) < 1e-5


def test_compiling_the_model_again_is_noticed():
    model = small_net()
    trainer = kr.UnrolledTrainer(model, 2, 8, jit_compile=False)
    model.layers[0].trainable = False
    model.compile(keras.optimizers.SGD(0.0), "mse")
    assert distance(trainer.train(*DATA).weights, model.layers[1].get_weights()) == 0


def test_adapting_a_layer_and_clipping_later_are_noticed():
    model = small_net(middle=[keras.layers.Normalization()])
    trainer = kr.UnrolledTrainer(model, 3, 8, shuffle=False, jit_compile=False)
    trainer.train(*DATA)
    model.layers[1].adapt(regression(width=6)[0] * 3)
    model.optimizer.clipnorm = 0.01
    check_against_fit(model, trainer.train(*DATA), DATA, 8, 1, tolerance=1e-3)


def test_flat_targets_and_validation_batches_are_taken_as_keras_takes_them():
    def squared(y, prediction):
        return tf.reduce_mean(tf.square(y - prediction), -1)

    model, data = (
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]),
        (DATA[0], np.arange(24)),
    )
    model.compile("sgd", keras.losses.MeanSquaredError("sum"))
    trainer = kr.UnrolledTrainer(model, epochs=1, batch_size=4, jit_compile=False, loss=squared)
    dataset = tf.data.Dataset.from_tensor_slices(data).batch(12)
    rates = {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 6)}
    result = trainer.hypergradients(data, dataset, rates, metrics={"squared": squared})
    result.state.apply_to(model)
    assert distance(result.loss, model.evaluate(dataset, verbose=0)) < 1e-5
    assert distance(result.metrics["squared"].loss, result.loss / 12) < 1e-5


def test_an_export_gives_hypergradients_with_tensorflow_alone(trainer, tmp_path):
    values = {"learning_rate": np.full(12, 0.03, "float32")}
    trainer.export(tmp_path / "trainer", DATA, regression(5), {"learning_rate": np.ones(12)})
    inputs = dict(zip(["x", "y", "x_val", "y_val"], DATA + VALIDATION, strict=True))
    np.savez(tmp_path / "inputs.npz", **inputs, **values)
    script = """
import sys
sys.modules["keras_revopt"] = None
import numpy as np
import pandas, tensorflow as tf
loaded, inputs = tf.saved_model.load("trainer"), dict(np.load("inputs.npz"))
alone = loaded.signatures["loss"](**inputs)["loss"]
np.savez("outputs.npz", alone=alone, **loaded.signatures["hypergradients"](**inputs))
"""
    command = [sys.executable, "-c", script]
    log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stderr
    assert b"custom gradients" not in log
    found, expected = (
        np.load(tmp_path / "outputs.npz"),
        trainer.hypergradients(DATA, VALIDATION, values),
    )
    assert distance(found["learning_rate"], expected.gradients) < 1e-5
    np.testing.assert_allclose([found["loss"], found["alone"]], expected.loss, rtol=1e-5)
    assert found["diverged_at"] == -1


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


def compiled(model, optimizer="sgd"):
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: compiled(keras.Sequential([keras.layers.Dense(2)])), {}, "must be built"),
        (
            lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]),
            {},
            "must be compiled",
        ),
        (lambda: compiled(OwnStep([keras.Input((4,)), keras.layers.Dense(2)])), {}, "train_step"),
        (lambda: small_net("adagrad"), {}, "Received: Adagrad"),
        (small_net, {"steps": 0}, "`steps` must be a positive integer"),
        (small_net, {"steps": 10**9}, "at most"),
        (small_net, {"epochs": 2}, "either"),
        (small_net, {"batch_size": 2.5}, "`batch_size`"),
        (small_net, {"strategy": "fast"}, "one of"),
        (
            lambda: small_net(keras.optimizers.Adam(amsgrad=True)),
            {"strategy": "reversible"},
            "AMSGrad",
        ),
    ],
)
def test_a_bad_model_or_argument_is_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        kr.UnrolledTrainer(build(), **{"steps": 3, **options})


@pytest.mark.parametrize(
    ("training", "validation", "values", "message"),
    [
        (DATA, VALIDATION, {"lr": 0.1}, "learning_rate.*Received: 'lr'"),
        (DATA, VALIDATION, {"beta_1": 0.1}, "Received: 'beta_1'"),
        (DATA, VALIDATION, {"momentum": np.ones(4) / 2}, r"shape \[4\].*use \[1, 4\]"),
        (DATA, VALIDATION, {"momentum": 1.5}, "from 0 to 1. Received: 1.5"),
        (DATA, VALIDATION, {"learning_rate": np.nan}, "finite"),
        (DATA, VALIDATION, {"learning_rate": "fast"}, "a number or an array"),
        (DATA, VALIDATION, {"initial_weights": [np.ones(3)]}, "shapes of"),
        ((DATA[0], DATA[1][:5]), VALIDATION, {}, "same number of examples"),
        (DATA, (DATA[0][:0], DATA[1][:0]), {}, "at least one"),
        (DATA[0], VALIDATION, {}, "`training_data` must be"),
        (tf.data.Dataset.from_tensor_slices(np.arange(4.0)), VALIDATION, {}, "dataset.batch"),
    ],
)
def test_a_bad_call_is_refused_before_any_tracing(
    training, validation, values, message, monkeypatch
):
    monkeypatch.setattr(program, "trace", lambda *_: pytest.fail("traced"))
    with pytest.raises(ValueError, match=message):
        kr.UnrolledTrainer(small_net(), 3, 8).hypergradients(training, validation, values)


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable, tf.constant])
def test_a_penalty_that_closes_over_something_differentiable_is_refused(make):
    strength = make(0.1)
    trainer = kr.UnrolledTrainer(small_net(), 3, 8, penalty=lambda w: strength * w[0] ** 2)
    with tf.GradientTape() as tape, pytest.raises(ValueError, match="gradient would be lost"):
        tape.watch(getattr(strength, "_value", strength))
        trainer.train(*DATA)


def test_data_without_targets_is_refused():
    with pytest.raises(ValueError, match="training data without `y`"):
        kr.UnrolledTrainer(small_net(), 3, 8).train(DATA[0])


def test_a_table_with_a_boolean_column_counts_as_floats():
    table = pandas.DataFrame({"size": [0.5, 2.0], "flag": [True, False]})
    np.testing.assert_array_equal(
        as_arrays((table, None, None), tf.float32)[1], [[[0.5, 1], [2, 0]]]
    )
