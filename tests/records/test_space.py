import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_revopt.records import Space
from tests.records.spaces import every_configuration, is_active, spaces, values_of


def number(name, low, high, **more):
    return {"name": name, "type": "range", "bounds": [low, high], **more}


def choice(name, values, **more):
    return {"name": name, "type": "choice", "values": values, **more}


def anywhere(space, count=20):
    """Points inside the cube, on its faces and beyond them."""
    points = np.random.default_rng(0).uniform(-0.2, 1.2, (count, space.width))
    return np.r_[points, np.zeros((1, space.width)), np.ones((1, space.width))]


def rounded(configuration):
    return frozenset((n, round(v, 9) if type(v) is float else v) for n, v in configuration.items())


@given(spaces())
def test_any_point_decodes_to_declared_values_of_the_active_parameters(parameters):
    space = Space(parameters)
    for configuration in space.decode(anywhere(space)):
        active = [p for p in parameters if is_active(p, configuration)]
        assert set(configuration) == {p["name"] for p in active}
        for p in active:
            value = configuration[p["name"]]
            if "bounds" in p:
                assert p["bounds"][0] <= value <= p["bounds"][1]
                assert type(value) is type(p["bounds"][0])
            if "bounds" not in p or "step" in p:
                assert value in values_of(p) or np.isclose(value, values_of(p), atol=1e-12).any()
        assert space.check(configuration) == configuration


@given(spaces())
def test_encoding_undoes_decoding(parameters):
    space = Space(parameters)
    points = space.snap(anywhere(space))
    configurations = space.decode(points)
    np.testing.assert_allclose(space.encode(configurations), points, atol=1e-4)
    for before, after in zip(
        configurations, space.decode(space.encode(configurations)), strict=True
    ):
        assert after == pytest.approx(before)


@given(spaces())
def test_inactive_values_do_not_reach_the_encoding(parameters):
    space = Space(parameters)
    spare = {p["name"]: p["bounds"][1] if "bounds" in p else values_of(p)[-1] for p in parameters}
    for configuration in space.decode(space.sample(8, 0)):
        plain, padded = space.encode([configuration, spare | configuration])
        np.testing.assert_array_equal(plain, padded)
        assert space.key(configuration) == space.key(spare | configuration)


@given(spaces())
def test_declarations_survive_json(parameters):
    space = Space(parameters)
    assert Space(json.loads(json.dumps(space.declarations()))).parameters == space.parameters


@given(spaces(finite=True))
def test_the_grid_is_every_configuration_once(parameters):
    space = Space(parameters)
    assert Counter(map(rounded, space.decode(space.grid))) == Counter(
        map(rounded, every_configuration(parameters))
    )


@given(st.lists(st.integers(-3, 3).filter(bool), min_size=3, max_size=3), st.integers(-12, 12))
def test_constraints_agree_with_brute_force(weights, bound):
    levels = [range(5), [0.0, 0.5, 1.0], [1, 2, 8]]
    parameters = [number("a", 0, 4), number("b", 0.0, 1.0, step=0.5), choice("c", [8, 1, 2])]
    text = "{} * a + {} * b + {} * c <= {}".format(*weights, bound)
    expected = {v for v in itertools.product(*levels) if np.dot(weights, v) <= bound}
    if not expected:
        with pytest.raises(ValueError, match="No values"):
            Space(parameters, [text])
        return
    space = Space(parameters, [text])
    assert {tuple(c.values()) for c in space.decode(space.grid)} == expected
    assert {tuple(c.values()) for c in space.decode(space.sample(50, 0))} <= expected


def test_a_sliver_of_the_cube_is_sampled_throughout():
    names = [f"x{i}" for i in range(12)]  # The simplex is two billionths of the cube.
    space = Space([number(name, 0.0, 1.0) for name in names], [" + ".join(names) + " <= 1"])
    values = np.array([list(c.values()) for c in space.decode(space.sample(400, 0))])
    assert values.sum(1).max() <= 1 + 1e-12 and len(np.unique(values, axis=0)) == 400
    assert values.mean(0) == pytest.approx(1 / 13, abs=0.04)


def test_no_level_is_favoured():
    space = Space([number("n", 1, 4), choice("c", ["a", "b", "c"])])
    drawn = space.decode(space.sample(6000, 0))
    for name, levels in (("n", 4), ("c", 3)):
        counts = list(Counter(c[name] for c in drawn).values())
        assert counts == pytest.approx([6000 / levels] * levels, rel=0.08)


@pytest.mark.parametrize(
    ("scale", "middle"), [("log_scale", 10.0), ("reverse_log_scale", 91.0), ("default", 50.5)]
)
def test_scales_and_their_slopes(scale, middle):
    space = Space([number("x", 1.0, 100.0, **{scale: True})])
    below, at, above = (c["x"] for c in space.decode(np.array([[0.5 - 1e-6], [0.5], [0.5 + 1e-6]])))
    assert at == pytest.approx(middle)
    assert space.slopes(np.array([[0.5]]))[0, 0] == pytest.approx((above - below) / 2e-6)


def test_axs_dependents_are_conditions():
    space = Space(
        [
            number("depth", 1, 2),
            choice("kind", ["tree", "line"], dependents={"tree": ["depth"]}),
        ]
    )
    assert sorted(map(len, space.decode(space.grid))) == [1, 2, 2]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ([number("x", 1.0, 0.0)], "Swap them"),
        ([number("x", 1.0, 1.0)], "'fixed'"),
        ([{"name": "x", "type": "range", "bounds": []}], "two finite numbers"),
        ([number("x", 0.0, float("inf"))], "two finite numbers"),
        ([number("x", "0", "1")], "two finite numbers"),
        ([number("x", -1e308, 1e308)], "too far apart"),
        ([number("x", 0.0, 1.0, log_scale=True)], "above 0"),
        ([number("x", 0.0, 1.0, step=2)], "'step'"),
        ([number("x", 0.5, 2, value_type="int")], "whole bounds"),
        ([number("x", 0, 1, logscale=True)], "unknown keys"),
        ([number("x", 0, 1), number("x", 0, 2)], "declared twice"),
        ([number("x", 0, 1, when={"y": [1]})], "no discrete parameter 'y'"),
        ([number("x", 0, 1, when={"y": [1]}), number("y", 0, 1, when={"x": [1]})], "circle"),
        ([choice("x", [])], "not empty"),
        ([choice("x", [1, 1])], "distinct"),
        ([choice("x", "abc")], "must be a list"),
        ([choice("x", [[1], [2]])], "Use a name"),
        ([{"name": "x", "bounds": [0, 1]}], "'type' must be"),
        ([{"type": "range"}], "with a 'name'"),
        ({"x": [0, 1]}, "list of dictionaries"),
    ],
)
def test_bad_declarations_name_the_rule(parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Space(parameters)
