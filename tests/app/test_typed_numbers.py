"""A number means what was typed, wherever it is typed; or the two readings are named."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.agent.networks.listed_layers import read_layers
from glueq.cli import main
from glueq.cli.flags import Parser
from glueq.common.errors import BadInputError
from glueq.common.schedules import read_schedule
from glueq.common.user_arguments import parse_argument
from glueq.config.options import OPTIONS, read_settings
from glueq.launch.request import make_request
from glueq.sweeps.config import swept_options

from support import ROOT

MINUS, NO_BREAK, NARROW = "\u2212", "\u00a0", "\u202f"
PARSER = Parser("train", "", OPTIONS)


def typed(flag, text):
    (value,) = PARSER.read([f"--{flag}", text]).values()
    return value


def in_a_file(line):
    Path("c.toml").write_text(f"seed = 1\n{line}  # why\n", encoding="utf-8")
    return make_request({"config": "c.toml"}).given[line.split()[0]]


@pytest.mark.parametrize(
    ("flag", "text", "value"),
    [
        *(
            ("max-steps", text, 100_000)
            for text in ("100,000", "100_000", "100k", "100 K", "0.1M", "1e5", "100000.0")
        ),
        *(("max-steps", f"100{mark}000", 100_000) for mark in (NO_BREAK, NARROW, " ", "'")),
        *(("max-steps", text, 1_500_000) for text in ("1.5M", "1,5m", "1.500.000", "1,500,000")),
        ("seed", "9007199254740993", 2**53 + 1),
        *(("target-score", text, -100) for text in ("-1e2", f"{MINUS}100", "-0.1k", "-.1e3")),
        ("target-score", "-1,000.5", -1000.5),
        ("target-score", "1.000,5", 1000.5),
        ("target-score", "18.375", 18.375),
        ("learning-rate", f"1e{MINUS}4", 1e-4),
        ("discount", "0,990", 0.99),
        ("discount", "1.000", 1),
    ],
)
def test_a_flag(flag, text, value):
    assert typed(flag, text) == value


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("max-steps", "100.000", "100.000 may be 100 or 100000"),
        ("max-steps", "1,500k", "may be 1500 or 1500000"),
        ("target-score", "12.500", "may be 12.5 or 12500"),
        ("max-steps", "10,00", "a whole number"),
        ("max-steps", "1,000,0", "a whole number"),
        ("max-minutes", "5m", "a number"),
        ("epsilon-schedule", "linear(1, 0.1, 100.000)", "may be 100 or 100000"),
        ("epsilon-schedule", "piecewise(0: 1, 50.000: 0.1)", "may be 50 or 50000"),
        ("layer", "1.000 tanh", "may be 1 or 1000"),
        ("env-arg", "version=1.10", "write version=1.1 for that number, or \"version='1.10'\""),
        ("agent-arg", "size=1,000", "may mark thousands or part values"),
        ("loss-arg", "sizes=[5, 1,000]", "may mark thousands or part values"),
    ],
)
def test_what_has_two_readings_or_none_is_refused(flag, text, cause, capsys):
    assert main(["train", f"--{flag}", text]) == 2
    said = capsys.readouterr().err
    assert (f"--{flag} must be" in said, cause in said, said.count("\n")) == (True, True, 1)


@given(st.integers(0, 10**15), st.sampled_from(["", ",", "_", " ", NO_BREAK, NARROW]))
def test_any_whole_number_with_any_mark_between_its_thousands(number, mark):
    assert typed("max-steps", f"{number:,}".replace(",", mark)) == number


@given(st.floats(-1e15, 1e15), st.sampled_from(["-", MINUS]))
def test_any_real_number_as_a_program_prints_it(number, minus):
    assert typed("target-score", repr(number).replace("-", minus)) == number


def test_a_config_file():
    for text in ("100,000", "100k", '"100k"', f"100{NO_BREAK}000", "1e5", "100000.000"):
        assert in_a_file(f"max_steps = {text}") == 100_000
    assert in_a_file(f"target_score = {MINUS}2.5") == -2.5
    assert in_a_file("discount = 0.990") == 0.99
    with pytest.raises(BadInputError, match=r"max_steps in c\.toml .* may be 100 or 100000"):
        in_a_file("max_steps = 100.000")


@pytest.mark.parametrize(
    "text",
    [
        "linear(1, 0.1, 100k)",
        "linear(1, 0.1, 100,000)",
        "Linear(1; 0,1; 100 000)",
        f"linear(1.000,1e{MINUS}1,100{NO_BREAK}000)",
        "piecewise(0: 1, 100,000: 0.1)",
    ],
)
def test_a_schedule(text):
    plain = read_schedule("linear(1, 0.1, 100000)", "")
    assert read_schedule(typed("epsilon-schedule", text), "") == plain


def test_a_sweeps_lists():
    options = swept_options()
    assert options["max_steps"].read(f"1k,1M, 2{NO_BREAK}500", "") == [1000, 10**6, 2500]
    assert options["target_score"].read(f"{MINUS}1,-2e1", "") == [-1, -20]
    assert options["seed"].read("1\u20133", "") == [1, 2, 3]
    for name, text in {
        "max_steps": "1k,100.000",
        "target_score": "-1,000",
        "seed": "1k,1,000",
    }.items():
        with pytest.raises(BadInputError, match=r"may be 100 or|commas separate values"):
            options[name].read(text, "")


def test_a_layer():
    for text in (f"1,000 bias={MINUS}0.5", "bias=-0.5, units=1k", f"1{NO_BREAK}000,bias=-0.5"):
        assert read_layers(typed("layer", text)) == read_layers(["1000 bias=-0.5"])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ("2024_01", "007", "00", "4k", "1#2", "8x8", "2024-01-05")),
        ("'1.10'", "1.10"),
        ("1.0", 1.0),
        ("1e-3", 0.001),
        ("1_000", 1000),
        (f"1{NO_BREAK}000", 1000),
        (f"[{MINUS}1, 0.50]", [-1, 0.5]),
        ("3,4", (3, 4)),
        ("64, 128", (64, 128)),
    ],
)
def test_an_argument_for_users_code(text, value):
    (argument,) = typed("env-arg", f"x={text}")
    assert repr(parse_argument(argument)[1]) == repr(value)
    assert typed("env-arg", argument) == [argument]


@given(st.text("0123456789_.,-e#jk() " + MINUS + NO_BREAK, max_size=8))
def test_a_stored_argument_keeps_its_meaning_when_it_is_passed_on(text):
    (argument,) = read_settings({"env_arg": [f"x={text}"]}, stored=True)["env_arg"]
    (passed_on,) = PARSER.read([f"--env-arg={argument}"])["env_arg"]
    assert parse_argument(passed_on) == parse_argument(f"x={text}")


def test_a_runs_config_keeps_its_meaning():
    config = Path(shutil.copy(ROOT / "tests/data/formats/run-v1/config.toml", "."))
    config.write_text(config.read_text().replace("rows=24", "rows=2_4"))
    assert make_request({"config": "config.toml"}).given["env_arg"][0] == "rows=24"
