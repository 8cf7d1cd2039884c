"""The task-spec parser and writer, and the codec's getters over them."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.common.errors import BadInputError
from glueq.glue.classic.task_spec import Dimensions, Range, TaskSpec, parse, write
from rlglue.utils.TaskSpecVRLGLUE3 import TaskSpecParser

from classic_peers import DATA, spec

CASES = [json.loads(line) for line in (DATA / "task_specs.jsonl").read_text().splitlines()]
# Where the Python 2 parser's answer is a bug of its own, by the cases' notes.
MISREAD = {"keyword_without_ranges", "padded_reward", "leading_zero"}
# Outside the grammar, but clear: how each differs from PLAIN.
PLAIN = TaskSpec(
    Dimensions((Range(1, 0, 9),)), Dimensions((Range(1, 0, 3),)), Range(1, -1, 1), discount=0.9
)
CLEAR = {
    "reward_with_repeat": {"rewards": Range(1, -2, 5)},
    "missing_extra": {"extra": ""},
    "missing_rewards": {"rewards": Range()},
    "lower_case_keywords": {},
    "discount_above_one": {"discount": 1.5},
    "doubles_before_ints": {"observations": Dimensions((Range(1, 0, 9),), (Range(1, 0, 1),))},
}


def cases(wanted):
    return pytest.mark.parametrize("case", [c for c in CASES if wanted(c)], ids=lambda c: c["name"])


def ranges(numbers, repeats):
    def build(repeat, pair, low, high):
        return Range(repeat, low or min(pair), high or max(pair))

    words = (st.sampled_from(["", "UNSPEC", word]) for word in ("NEGINF", "POSINF"))
    return st.builds(build, repeats, st.tuples(numbers, numbers), *words)


REALS = st.floats(allow_nan=False, allow_infinity=False)
DIMENSIONS = st.builds(
    Dimensions,
    st.lists(ranges(st.integers(-(2**31), 2**31), st.integers(1, 999)), max_size=3).map(tuple),
    st.lists(ranges(REALS, st.integers(1, 999)), max_size=3).map(tuple),
    st.integers(0, 999),
)
SPECS = st.builds(
    TaskSpec,
    DIMENSIONS,
    DIMENSIONS,
    ranges(REALS, st.just(1)),
    st.sampled_from(["episodic", "continuing", "bandit"]),
    st.floats(0, 1),
    st.text().map(str.strip),
)


def test_every_case_is_here():
    assert (len(CASES), sum(case["grammatical"] for case in CASES)) == (32, 17)


@cases(lambda case: case["grammatical"])
def test_a_grammatical_spec_is_accepted_and_written_back(case):
    parsed = parse(case["spec"])
    assert parsed.version == case["python"]["version"]
    assert parse(write(parsed)) == parsed
    assert ")(" not in write(parsed)


@cases(lambda case: case["name"] in CLEAR)
def test_what_an_old_parser_took_is_taken_where_it_is_clear(case):
    assert parse(case["spec"]) == replace(PLAIN, **{"extra": "note"} | CLEAR[case["name"]])


def test_a_spec_as_python_rl_writes_it():
    parser = TaskSpecParser(
        "VERSION RL-Glue-3.0 PROBLEMTYPE episodic DISCOUNTFACTOR 1.0 OBSERVATIONS "
        "DOUBLES (-inf Infinity) (2,-1.2,0.6) INTS (0 4.0) ACTIONS INTS (0 2) REWARDS (0 -1.0) "
        "EXTRAS Mountain car, noisy"
    )
    assert parser.getDoubleObservations() == [["NEGINF", "POSINF"], [-1.2, 0.6], [-1.2, 0.6]]
    assert (parser.getIntObservations(), parser.getExtra()) == ([[0, 4]], "Mountain car, noisy")


@cases(lambda case: not case["grammatical"] and case["name"] not in CLEAR)
def test_any_other_ungrammatical_spec_is_refused_in_one_line(case, capsys):
    with pytest.raises(BadInputError, match=r"^the task spec is not valid: .+$"):
        parse(case["spec"])
    parser = TaskSpecParser(case["spec"])
    assert parser.valid == case["python"]["valid_at_first"]
    assert (parser.getIntObservations(), parser.valid, parser.getExtra()) == ("", False, "")
    assert parser.last_error in capsys.readouterr().err


@cases(lambda case: case["grammatical"] and case["name"] not in MISREAD)
def test_the_getters_answer_as_the_python_2_codec_did(case):
    def merged(bounds):
        return bounds and [[len(list(alike)), *pair] for pair, alike in itertools.groupby(bounds)]

    parser = TaskSpecParser(case["spec"])
    assert case["python"] == {
        "valid_at_first": parser.valid,
        "version": parser.getVersion(),
        "problem_type": parser.getProblemType(),
        "discount": parser.getDiscountFactor(),
        "obs_ints": merged(parser.getIntObservations()),
        "obs_doubles": merged(parser.getDoubleObservations()),
        "obs_chars": parser.getCharCountObservations(),
        "act_ints": merged(parser.getIntActions()),
        "act_doubles": merged(parser.getDoubleActions()),
        "act_chars": parser.getCharCountActions(),
        "rewards": merged(parser.getRewardRange()),
        "extra": parser.getExtra(),
        "valid_at_end": parser.valid,
    }


def test_the_section_getters_fill_in_absent_parts():
    parser = TaskSpecParser(spec("DOUBLES (2 0 POSINF)"))
    assert parser.getObservations() == "INTS (0 0 0) DOUBLES (2 0 POSINF) CHARCOUNT 0"
    assert parser.getReward() == "(UNSPEC UNSPEC)"
    assert [parser.isSpecial(bound) for bound in parser.getDoubleObservations()[0]] == [False, True]


def test_a_leading_zero_is_not_octal():
    assert parse(spec("INTS (0 010)")).observations.ints == (Range(1, 0, 10),)


@pytest.mark.parametrize(
    "observations",
    [
        "INTS (0 open('made','w'))",
        "INTS (1000001 0 1)",
        "INTS (600000 0 1) (600000 0 2)",
        "INTS (-1 0 1)",
        "INTS (0 1_0)",
        f"INTS (0 {'9' * 5000})",
        "DOUBLES (0 1e999)",
        "DOUBLES (nan 1)",
        "CHARCOUNT 99999999999",
    ],
    ids=lambda text: text[:30],
)
def test_code_and_absurd_numbers_are_refused(observations):
    with pytest.raises(BadInputError, match=r"^.{20,150}$"):
        parse(spec(observations))
    assert not Path("made").exists()


@given(SPECS)
def test_what_is_written_is_parsed(task):
    assert parse(write(task)) == task


@given(SPECS, st.data())
def test_a_damaged_spec_is_refused_or_means_something_that_can_be_written(task, data):
    text = write(task)
    start = data.draw(st.integers(0, len(text)))
    insertion = data.draw(
        st.text(max_size=3) | st.sampled_from(["(", ")", " ", "-", "e9", " INTS"])
    )
    try:
        parsed = parse(text[:start] + insertion + text[start + data.draw(st.integers(0, 9)) :])
    except BadInputError as error:
        assert "\n" not in str(error)
    else:
        assert parse(write(parsed)) == parsed
