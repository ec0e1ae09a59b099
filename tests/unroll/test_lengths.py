"""Any length: every way back gives the answer of the stored adjoint, in the memory allowed."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from keras_revopt.unroll import recording, reversible
from tests.unroll.references import distance, flat, regression, small_net

DATA, VALIDATION, STEPS = regression(), regression(seed=1), 300
VALUES = {"learning_rate": np.full(STEPS, 0.02, "float32"), "momentum": 0.7}


def net():
    return small_net(middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.1, seed=1)])


def hypergradients(trainer, **changes):
    return trainer.hypergradients(DATA, VALIDATION, {**VALUES, **changes})


@pytest.fixture(scope="module")
def stored():
    return kr.UnrolledTrainer(net(), STEPS, 8, strategy="stored")


@pytest.fixture(scope="module")
def tight():
    """With too little room for the whole stack, so that it takes snapshots as well."""
    return kr.UnrolledTrainer(net(), STEPS, 8, strategy="reversible", memory_budget=4000)


@pytest.fixture(scope="module")
def exact():
    return kr.UnrolledTrainer(net(), STEPS, 8, strategy="reversible")


def test_reversal_keeps_only_the_bits_that_momentum_forgets(stored, exact):
    result, expected = hypergradients(exact), hypergradients(stored)
    assert result.strategy == "reversible"
    assert distance(result.gradients, expected.gradients) < 1e-4
    stack = (
        result.bytes_kept
        - hypergradients(exact, momentum=1.0 - 1e-3, learning_rate=np.full(STEPS, 1e-5)).bytes_kept
    )
    assert stack == int(STEPS * np.log2(1 / 0.7) / 8) * len(flat(result.state.weights))


def test_snapshots_combine_with_reversal_under_a_budget(stored, tight):
    result = hypergradients(tight, momentum=0.05)
    assert (result.strategy, result.bytes_kept <= 4000) == ("reversible", True)
    assert STEPS * np.log2(1 / 0.05) / 8 * len(flat(result.state.weights)) > 4000
    assert distance(result.gradients, hypergradients(stored, momentum=0.05).gradients) < 1e-4


def test_checkpointing_repeats_the_stored_adjoint(stored):
    trainer = kr.UnrolledTrainer(net(), STEPS, 8, strategy="checkpointed", memory_budget=6000)
    result = hypergradients(trainer)
    assert (result.strategy, result.bytes_kept <= 6000) == ("checkpointed", True)
    assert distance(result.gradients, hypergradients(stored).gradients) < 1e-5


def test_a_factor_of_zero_falls_back(stored, exact):
    result = hypergradients(exact, momentum=0.0)
    assert result.strategy == "checkpointed" or result.strategy == "stored"
    assert distance(result.gradients, hypergradients(stored, momentum=0.0).gradients) < 1e-5


def test_an_overflow_falls_back(stored, exact, monkeypatch):
    monkeypatch.setitem(reversible._BITS, tf.float32, 60)
    result = hypergradients(exact)
    assert result.strategy == "stored"
    assert distance(result.gradients, hypergradients(stored).gradients) < 1e-5


def test_an_inexact_reversal_falls_back_eagerly_and_in_a_graph(stored, monkeypatch, caplog):
    unpack = reversible.Reversible._unpack

    def corrupt(*arguments):
        return {name: plane + 1 for name, plane in unpack(*arguments).items()}

    monkeypatch.setattr(reversible.Reversible, "_unpack", corrupt)
    trainer, expected = (
        kr.UnrolledTrainer(net(), STEPS, 8, strategy="reversible"),
        hypergradients(stored),
    )
    in_graph = tf.function(lambda: hypergradients(trainer).gradients)()
    with caplog.at_level(logging.INFO, "keras_revopt"):
        result = hypergradients(trainer)
    assert "did not arrive" in caplog.text
    assert result.strategy == "stored"
    assert distance(result.gradients, expected.gradients) < 1e-4
    assert distance(in_graph, expected.gradients) < 1e-4


def test_a_budget_holds_inside_a_tf_function(stored, tight):
    @tf.function
    def run(rates):
        with tf.GradientTape() as tape:
            tape.watch(rates)
            state = tight.train(*DATA, {"learning_rate": rates, "momentum": 0.05})
            loss = tight.evaluate(state, *VALIDATION)
        return tape.gradient(loss, rates)

    expected = hypergradients(stored, momentum=0.05).gradients["learning_rate"]
    assert distance(run(tf.constant(VALUES["learning_rate"])), expected) < 1e-4


@pytest.mark.parametrize("name", ["stored", "exact"])
def test_a_diverged_run_says_when_and_gives_no_gradient(name, request):
    trainer = request.getfixturevalue(name)
    rates = np.where(np.arange(STEPS) < 100, 0.02, 1e4)
    result = hypergradients(trainer, learning_rate=rates)
    assert 100 <= result.diverged_at <= 103
    assert np.isnan(result.loss) and np.isnan(flat(result.gradients)).all()
    with pytest.raises(ValueError, match="diverged at step 10"):
        result.state.apply_to(trainer.model)


def test_a_budget_that_nothing_fits_is_refused_before_any_data():
    with pytest.raises(ValueError, match=r"The least that would do is \d+ bytes"):
        kr.UnrolledTrainer(net(), STEPS, 8, memory_budget=500)


@pytest.mark.parametrize("on_device", [0, 10**6])
def test_a_dataset_gives_what_its_arrays_do(monkeypatch, on_device):
    monkeypatch.setattr(recording, "_ON_DEVICE", on_device)
    monkeypatch.setattr(recording, "_IN_MEMORY", 100)
    monkeypatch.setattr(recording, "_WINDOW_STEPS", 7)
    trainer = kr.UnrolledTrainer(
        small_net(), epochs=6, batch_size=10, shuffle=False, strategy="reversible"
    )
    datasets = [tf.data.Dataset.from_tensor_slices(data).batch(10) for data in (DATA, VALIDATION)]
    expected = trainer.hypergradients(DATA, VALIDATION, {"momentum": 0.5})
    result = trainer.hypergradients(*datasets, {"momentum": 0.5})
    assert result.strategy == "reversible"
    assert distance([result.loss, result.gradients], [expected.loss, expected.gradients]) < 1e-6


def test_a_dataset_is_counted_whether_or_not_it_knows_its_length():
    known = tf.data.Dataset.from_tensor_slices(regression(24)).batch(10)
    trainer = kr.UnrolledTrainer(small_net(), epochs=2)
    assert trainer.steps_for(known) == trainer.steps_for(known.filter(lambda *_: True)) == 6
    assert kr.UnrolledTrainer(small_net(), 7).steps_for(known.repeat()) == 7


def test_batches_that_differ_in_one_byte_are_told_apart():
    batches = np.zeros((600, 1, 600), "uint8")
    batches[np.arange(600), 0, np.arange(600)] = 1
    dataset = tf.data.Dataset.from_tensor_slices(batches)
    window = recording.Recording(dataset, None, 2, tf.float32).window(tf.constant(0))
    replayed = tf.gather(window["tables"][0][0], window["places"][:, 1])
    np.testing.assert_array_equal(replayed, np.r_[batches, batches])


def test_a_random_dataset_is_replayed_exactly_also_in_a_graph(monkeypatch):
    monkeypatch.setattr(recording, "_ON_DEVICE", 0)
    rng, drawn = np.random.default_rng(0), []

    def batches():
        while True:
            drawn.append(regression(8, seed=rng.integers(1000)))
            yield drawn[-1]

    specs = (tf.TensorSpec([8, 4]), tf.TensorSpec([8, 2]))
    dataset = tf.data.Dataset.from_generator(batches, output_signature=specs)
    validation = tf.data.Dataset.from_tensor_slices(VALIDATION).batch(8)
    trainer = kr.UnrolledTrainer(
        small_net(), 9, 8, False, strategy="checkpointed", jit_compile=False
    )
    found = tf.function(
        lambda: trainer.hypergradients(dataset, validation, {"momentum": 0.5}).gradients
    )()
    arrays = tuple(map(np.concatenate, zip(*drawn[:9], strict=True)))
    expected = trainer.hypergradients(arrays, VALIDATION, {"momentum": 0.5}).gradients
    assert distance(found, expected) < 1e-5


def test_a_dataset_that_cannot_be_replayed_is_refused():
    once = iter([regression(8)])
    specs = (tf.TensorSpec([8, 4]), tf.TensorSpec([8, 2]))
    trainer = kr.UnrolledTrainer(small_net(), 3)
    with pytest.raises(ValueError, match="empty on pass 2"):
        trainer.train(tf.data.Dataset.from_generator(lambda: once, output_signature=specs))
    with pytest.raises(TypeError, match="can be replayed"):
        trainer.train(batch for batch in [regression(8)])


def test_two_devices_share_each_batch_and_match_one(mirrored):
    values = {"learning_rate": np.full(9, 0.05), "sample_weight": np.linspace(0, 2, 24)}
    alone = kr.UnrolledTrainer(small_net(kernel_regularizer="l2"), 9, 7, jit_compile=False)
    expected = alone.hypergradients(DATA, VALIDATION, values)
    with mirrored.scope():
        trainer = kr.UnrolledTrainer(small_net(kernel_regularizer="l2"), 9, 7)
        result = trainer.hypergradients(DATA, VALIDATION, values)
        result.state.apply_to(trainer.model)
    assert distance([result.loss, result.gradients], [expected.loss, expected.gradients]) < 1e-5
    (runner,) = trainer._unrolling._runners.values()
    products = [op for op in runner.step.traced.graph.get_operations() if op.type == "MatMul"]
    assert {op.device[-5:] for op in products} == {"CPU:0", "CPU:1"}


def test_gradients_too_faint_for_fixed_point_are_taken_in_floats():
    faint = (*DATA, np.full(len(DATA[0]), 1e-9))
    results = [
        kr.UnrolledTrainer(
            small_net(keras.optimizers.Adam(1.0)), 5, 8, strategy=strategy
        ).hypergradients(faint, VALIDATION, {"learning_rate": 1.0})
        for strategy in ("reversible", "stored")
    ]
    assert distance(*(result.gradients for result in results)) < 1e-5
