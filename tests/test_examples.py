"""The quickstart, and the trainer's examples in their quick modes on the bundled digits."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, pattern):
        digits = load_digits()
        np.savez(tmp_path / "digits.npz", x=digits.images * 16, y=digits.target)
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--data", "digits.npz"])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert name == "quickstart" or (tmp_path / f"{name}.png").stat().st_size > 1000
        return [float(number) for number in re.findall(pattern, capsys.readouterr().out)]

    return run


def test_the_quickstart_improves_the_exported_model(run):
    before, after = run("quickstart", r"tuning: +([\d.]+)%")
    assert after > max(before + 2, 95)


def test_learned_schedules_lower_the_loss(run):
    first, last, _ = run("learned_schedules", r"([\d.]+) at")
    assert last < first


def test_a_penalty_per_weight_beats_a_single_one(run):
    single, each = run("per_weight_regularization", r"loss ([\d.]+)")
    assert each < single


def test_distilled_images_teach_more_than_real_ones(run):
    real, distilled = run("distillation", r"([\d.]+)%")
    assert distilled > real + 10


def test_mislabelled_examples_get_low_weights(run):
    found, _, _ = run("mislabelled_examples", r"([\d.]+)%")
    assert found > 50  # of which chance would find 30
