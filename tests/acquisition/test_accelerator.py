"""The padded, compiled path that accelerators take, run on the CPU."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from keras_revopt.acquisition.examples import example_programs
from keras_revopt.surrogates import Backend
from tests.surrogates.data import cube, fit, wave_gradient

TOLERANCES = {"float64": 1e-6, "float32": 2e-2}


@pytest.fixture(scope="module", params=list(TOLERANCES))
def programs(request):
    return request.param, example_programs(Backend(True, request.param), trials=20)


@pytest.mark.parametrize("name", ["likelihood", "acquisition"])
def test_padded_programs_equal_the_plain_ones(programs, name):
    dtype, compiled = programs
    plain, x = example_programs(Backend(), trials=20)[name]
    for found, expected in zip(compiled[name][0](x), plain(x), strict=True):
        tolerance = TOLERANCES[dtype]
        np.testing.assert_allclose(found[: len(expected)], expected, tolerance, tolerance)


@pytest.mark.parametrize("name", ["likelihood", "acquisition"])
def test_hlo_has_static_shapes_and_no_host_calls(programs, name):
    dtype, compiled = programs
    program, x = compiled[name]
    hlo = program.compiler_ir(x)
    assert " dot(" in hlo
    assert not re.search(r"custom-call|infeed|outfeed| send\(| recv\(", hlo)
    assert not re.search(r"\[[\d,]*(<=|\?)|set-dimension-size", hlo)
    if dtype == "float32":
        assert "f64[" not in hlo
        assert all("highest" in line for line in hlo.splitlines() if " dot(" in line)
        assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_derivative_rows_compile():
    points, queries = cube(7), cube(5, seed=1)
    plain = fit(points, gradients=wave_gradient(points))
    compiled = fit(
        points, gradients=wave_gradient(points), backend=Backend(True), state=plain.state
    )
    assert compiled.posterior.has_derivatives
    np.testing.assert_allclose(compiled.predict(queries), plain.predict(queries), atol=1e-6)


@pytest.mark.parametrize(
    ("device", "expected"),
    [("CPU", Backend()), ("GPU", Backend(True)), ("TPU", Backend(True, "float32"))],
)
def test_the_backend_suits_the_device(monkeypatch, device, expected):
    devices = [SimpleNamespace(device_type=kind) for kind in ("CPU", device)]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda: devices)
    assert Backend.choose() == expected


def test_the_direct_call_equals_tensorflows_public_one():
    program, x = example_programs(Backend(), trials=20)["likelihood"]
    function, arguments = program.export(x)
    np.testing.assert_allclose(program(x)[1], function(*arguments)[1])
