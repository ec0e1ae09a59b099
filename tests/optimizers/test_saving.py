"""Files keep all of an optimizer's state."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_revopt as kr
from keras_revopt.optimizers import record
from tests.optimizers.samples.write import exact_batch
from tests.optimizers.setups import (
    assert_close,
    assert_same,
    batches_of,
    fit,
    model_with,
    ours,
    state_of,
    stock,
)

SAMPLES = Path(__file__).with_name("samples")
BATCHES = batches_of(6)


def printed_by(script, argument):
    command, root = [sys.executable, "-c", script, argument], Path(__file__).parents[2]
    result = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stderr
    return result.stdout


def blank(optimizer):
    """A model of the same shape, whose weights and dropout seed differ."""
    model = model_with(optimizer)
    for variable in model.variables:
        variable.assign(variable + 1)
    return model


def through_keras(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def through_weights(model, folder):
    model.save_weights(folder / "model.weights.h5")
    copy = blank(ours("adam", history=model.optimizer.history))
    copy.optimizer.build(copy.trainable_variables)
    copy.load_weights(folder / "model.weights.h5")
    return copy


def through_checkpoint(model, folder):
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(folder / "checkpoint")
    copy = blank(ours("adam", history=model.optimizer.history))
    copy.optimizer.build(copy.trainable_variables)
    tf.train.Checkpoint(model=copy, optimizer=copy.optimizer).restore(path).assert_consumed()
    return copy


@pytest.mark.parametrize("history", [None, 10])
@pytest.mark.parametrize("through", [through_keras, through_weights, through_checkpoint])
def test_a_loaded_model_resumes_identically_and_rewinds(through, history, tmp_path):
    model = model_with(ours("adam", history=history))
    earlier = state_of(fit(model, BATCHES[:3]))
    copy = through(fit(model, BATCHES[3:4]), tmp_path)
    assert_same(state_of(fit(copy, BATCHES[4:])), state_of(fit(model, BATCHES[4:])))
    kr.rewind(copy, BATCHES[3:])
    assert_close(state_of(copy), earlier, 0 if history else 1e-3)


@pytest.mark.parametrize("history", [None, 2000])
def test_a_file_keeps_exclusions_from_weight_decay_and_outlives_a_new_rate(history, tmp_path):
    optimizer = ours("adamw", history=history, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = model_with(optimizer)
    earlier = state_of(fit(model, BATCHES[:2]))
    fit(model, BATCHES[2:3]).optimizer.learning_rate = 0.001
    copy = through_keras(model, tmp_path)
    assert copy.optimizer.history_bytes() == optimizer.history_bytes()
    assert_same(state_of(fit(copy, BATCHES[3:4])), state_of(fit(model, BATCHES[3:4])))
    kr.rewind(copy, BATCHES[2:4])
    assert_close(state_of(copy), earlier, 0 if history else 1e-3)


def test_steps_under_other_exclusions_are_not_undone(tmp_path):
    optimizer = ours("adamw")
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    fit(model_with(optimizer), BATCHES).save_weights(tmp_path / "w.weights.h5")
    other = model_with(ours("adamw"))
    other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "w.weights.h5")
    with pytest.raises(kr.IrreversibleError, match="another optimizer wrote"):
        kr.rewind(other, BATCHES[-1:])


def test_a_trained_model_with_dropout_is_a_saved_model(tmp_path):
    model = fit(model_with(ours("adam")), BATCHES)
    tf.saved_model.save(model, tmp_path)
    loaded, x = tf.saved_model.load(tmp_path), tf.ones([1, 4])
    (output,) = loaded.signatures["serving_default"](x).values()
    np.testing.assert_allclose(output, model(x), rtol=1e-5)


def test_format_1_rewinds_in_floating_point():
    model = keras.saving.load_model(SAMPLES / "format-1-floating.keras")
    kr.rewind(model, [exact_batch(step) for step in range(3)])
    np.testing.assert_allclose(model.layers[0].kernel, 0.3, rtol=1e-5)


def test_a_fresh_process_opens_the_sample_of_each_format_and_rewinds():
    """It also shows that the optimizers load on demand, and without the search's libraries."""
    script = """
import sys
import keras_revopt as kr
import keras
from tests.optimizers.samples.write import STEPS, exact_batch

for number in range(1, kr.optimizers.record.FORMAT + 1):
    model = keras.saving.load_model(f"{sys.argv[1]}/format-{number}.keras")
    kr.rewind(model, [exact_batch(step) for step in range(STEPS)])
    print({str(w) for weights in model.get_weights() for w in weights.ravel()})
print([name for name in ("tensorflow_probability", "keras_tuner") if name in sys.modules])
"""
    assert printed_by(script, SAMPLES) == "{'0.3'}\n" * record.FORMAT + "[]\n"


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    model = fit(model_with(ours("adam")), BATCHES)
    with monkeypatch.context() as patch:
        patch.setattr(record, "FORMAT", record.FORMAT + 1)
        model.save(tmp_path / "later.keras")
    with pytest.raises(ValueError, match="Upgrade keras-revopt"):
        keras.saving.load_model(tmp_path / "later.keras")


def test_weights_files_pass_between_ours_and_the_namesake(tmp_path):
    model, namesake = model_with(ours("adam", history=10), 0.0), model_with(stock("adam"), 0.0)
    fit(model, BATCHES), fit(namesake, BATCHES[:2])
    for source, target in ((namesake, model), (model, namesake)):
        fit(source, BATCHES[:1]).save_weights(tmp_path / "w.weights.h5")
        target.load_weights(tmp_path / "w.weights.h5")
        assert_same(state_of(target), state_of(source))
    assert model.optimizer.undoable_steps() == 1


def test_an_exported_model_loads_with_tensorflow_alone(tmp_path):
    model, x = fit(model_with(ours("adam", history=10)), BATCHES), np.ones((1, 4), "float32")
    model.export(tmp_path / "exported", verbose=False)
    script = (
        "import sys; sys.modules['keras_revopt'] = None; import tensorflow as tf;"
        "model = tf.saved_model.load(sys.argv[1]); print(*model.serve(tf.ones([1, 4])).numpy()[0])"
    )
    printed = printed_by(script, tmp_path / "exported")
    np.testing.assert_allclose(np.array(printed.split(), float), model(x)[0], rtol=1e-5)
