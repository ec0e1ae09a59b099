"""The optimizers' examples, in their quick modes."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, "--quick"])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_rewinding_recovers_from_the_loss_spike(run):
    printed = run("loss_spike.py")
    spiked, rewound, final = map(float, re.findall(r"accuracy ([\d.]+)%", printed))
    assert "spike at step 66" in printed
    assert spiked < 70 < 85 < min(rewound, final)


def test_information_loss_is_plotted(run, tmp_path):
    bits = dict(re.findall(r"(.+): ([\d.-]+) bits", run("information_loss.py")))
    assert float(bits["Momentum 0.9"]) == pytest.approx(-2410 * math.log2(0.9), abs=0.01)
    assert abs(float(bits["SGD"])) < 20
    assert (tmp_path / "information_loss.png").stat().st_size > 10_000
