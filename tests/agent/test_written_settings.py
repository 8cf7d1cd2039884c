"""Schedules and listed layers, as people type them."""

import contextlib
import math
import tomllib

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from glueq.agent.networks.listed_layers import ListedLayer, read_layers
from glueq.common.errors import BadInputError
from glueq.common.schedules import read_schedule
from glueq.config.options import read_settings

SIZES = st.floats(0, 10)
LAYERS = st.fixed_dictionaries(
    {"units": st.integers(1, 16_384)},
    optional={
        "activation": st.sampled_from(["relu", "leaky_relu", "tanh", "linear", "softmax"]),
        "layer_norm": st.booleans(),
        "bias": st.floats(-10, 10) | st.just("none"),
        "weights": SIZES | st.sampled_from(["he", "glorot"]),
        "l1": SIZES,
        "l2": SIZES,
    },
)


def jumbles(*words):
    return st.lists(st.sampled_from(words), max_size=9).map("".join)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.3", [0.3, 0.3, 0.3, 0.3]),
        ("constant(0.3)", [0.3, 0.3, 0.3, 0.3]),
        (" Linear (1; 0.2; 1e2) ", [1, 0.6, 0.2, 0.2]),
        ("exponential(1, 0.1, 100)", [0.1 + 0.9 * math.exp(-each) for each in (0, 0.5, 1, 3)]),
        ("piecewise(25: 0, 75: 1, 125: 0.5)", [0, 0.5, 0.75, 0.5]),
    ],
)
def test_each_kind_of_schedule(text, values):
    schedule = read_schedule(text, "--flag")
    assert [schedule(step) for step in (0, 50, 100, 300)] == pytest.approx(values)


@given(
    st.dictionaries(st.integers(0, 10**9), SIZES, min_size=1, max_size=5),
    st.integers(0, 10**9),
    st.sampled_from([",", ";", " ,\n"]),
)
def test_a_piecewise_schedule_interpolates_as_numpy_does(points, step, separator):
    steps, values = zip(*sorted(points.items()), strict=True)
    text = separator.join(f"{at:_}: {points[at]}" for at in steps)
    schedule = read_schedule(f"PIECEWISE({text})", "--flag")
    assert schedule(step) == pytest.approx(np.interp(step, steps, values), abs=1e-9)
    assert tuple(map(schedule, steps)) == values


@given(
    st.sampled_from(["{}", "linear({})", "piecewise({})", "exponential({})"]),
    jumbles("0", "1", "0.5", "-", ",", ",", ":", "nan", "inf", "e9", " ", ")"),
)
def test_any_text_is_refused_or_is_a_schedule_within_the_range(form, arguments):
    with contextlib.suppress(BadInputError):
        schedule = read_schedule(form.format(arguments), "--flag", 1)
        assert all(0 <= schedule(step) <= 1 for step in (0, 1, 7, 10**12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("linear(1, 0.1, 10,000)", "must be a number, linear"),
        ("0,5", "must be a number, linear"),
        ("linear(1, 0, 0)", "must rise"),
        ("piecewise(-5: 1, 5: 0)", "from 0 or more"),
        ("linear(2, 0, 9)", "from 0 to 1"),
    ],
)
def test_a_faulty_schedule_is_named(text, message):
    with pytest.raises(BadInputError, match=f"--flag.*{message}"):
        read_schedule(text, "--flag", 1)


@given(st.lists(LAYERS, min_size=1, max_size=3), st.sampled_from([" ", ", ", ";"]), st.booleans())
def test_a_layer_is_the_same_as_words_as_a_toml_table_and_from_python(layers, separator, shouts):
    expected = [ListedLayer(**fields) for fields in layers]
    texts = [
        separator.join(
            str(value) if name in ("units", "activation") else f"{name} = {value}"
            for name, value in fields.items()
        )
        for fields in layers
    ]
    tables = tomllib.loads(tomli_w.dumps({"layer": layers}))
    for given_as in (
        {"layer": [t.upper() if shouts else t for t in texts]},
        tables,
        {"layer": layers},
    ):
        assert read_layers(read_settings(given_as)["layer"]) == expected


@given(
    jumbles("8", " ", " ", "=", "tanh", "l1=", "bias=", "weights=", "nan", "inf", "-", "1e40", ",")
)
def test_any_text_is_refused_or_is_a_layer_with_usable_numbers(text):
    with contextlib.suppress(BadInputError):
        (layer,) = read_layers([f"8 {text}"])
        numbers = [
            each for each in (layer.bias, layer.weights, layer.l1) if isinstance(each, float)
        ]
        assert all(abs(each) < 3e38 for each in numbers)


@pytest.mark.parametrize(
    "text", ["64,64", "tanh", "0", "8 tan", "8 l1=nan", "8 l2=inf", "8 bias=1e40"]
)
def test_a_faulty_layer_is_named(text):
    with pytest.raises(BadInputError, match=f"--layer '{text}'"):
        read_layers([text])
