import importlib

import keras
import pytest

import keras_revopt as kr
from keras_revopt.benchmarks import device
from keras_revopt.cli import main
from keras_revopt.progress import progress


def test_every_public_name_loads():
    assert all(getattr(kr, name) is not None for name in dir(kr))
    with pytest.raises(AttributeError, match="Trainer"):
        _ = kr.Trainer


def test_another_keras_backend_is_refused(monkeypatch):
    rules = kr.rules
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(ImportError, match=r"'jax'\. Set KERAS_BACKEND=tensorflow"):
        importlib.reload(rules)


def test_the_device_check_passes_on_a_second_cpu(capsys):
    assert main(["check-device", "CPU:1"]) == 0
    assert capsys.readouterr().out.count("bit for bit") == 2


def test_the_device_check_fails_on_a_wrong_answer_or_device(monkeypatch, capsys):
    wrong = device.Check("hypergradient", False, 0.5, 1.0, 1.0)
    assert main(["check-device", "GPU:7"]) == 1
    monkeypatch.setattr(device, "check_device", lambda _: [wrong])
    assert main(["check-device"]) == 1
    output = capsys.readouterr()
    assert "FAILED" in output.out and "TensorFlow sees" in output.err


def test_a_bar_on_a_terminal_leaves_redirected_prints_alone(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress("Working", 1):
        print("kept")
    assert capsys.readouterr().out == "kept\n"
