import math

import pytest

import keras_revopt as kr
from keras_revopt.tuner.thrift import worth_differentiating


def history(slopes, unit=1.0):
    """Losses from 1 up, with these derivatives for a parameter whose range is `unit`."""
    study = kr.Study([{"name": "x", "type": "range", "bounds": [0.0, unit]}], {"loss": "min"})
    for place, slope in enumerate(slopes):
        gradients = None if slope is None else {"loss": {"x": slope}}
        study.attach({"x": unit * place / 20}, {"loss": 1 + place / 10}, gradients)
    return study.history()


@pytest.mark.parametrize(
    ("slopes", "expected"),
    [
        ([], True),
        ([None] * 5, True),
        ([1, 1e9, 2, math.nan, 3], True),
        ([1, 1e9, 2, math.nan, -1e4], False),
        ([1e9] * 3 + [None] * 10, False),
        ([1e9] * 3 + [1] * 4, True),
    ],
)
def test_an_ordinary_trial_is_skipped_only_while_derivatives_are_chaotic(slopes, expected):
    assert worth_differentiating(history(slopes), "loss", 1.5) == expected


def test_a_new_best_is_always_differentiated_and_a_diverged_run_never():
    assert worth_differentiating(history([1e9] * 6), "loss", 0.9)
    assert not worth_differentiating(history([1] * 6), "loss", math.nan)


def test_the_parameters_units_do_not_matter():
    assert worth_differentiating(history([1e6] * 6, unit=1e-6), "loss", 1.5)
    assert not worth_differentiating(history([1.0] * 6, unit=1e6), "loss", 1.5)
