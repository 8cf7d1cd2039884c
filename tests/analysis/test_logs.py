"""Logs and configs as people save them."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.analysis.runs import RESULT_COLUMNS, SCORE, thinned
from glueq.common.errors import BadInputError
from glueq.storage.config_file import read_config
from glueq.storage.log_reader import as_log, read_rows, read_table

from support import logged

CLEAN = """\
epoch,num_episodes,total_reward,reward_per_epoch,mean_q,step,protocol,seconds
1,10,-205,-20.5,,250000,fast,612.25
2,8,10004,1250.5,1.25e-05,500000,fast,1230.5
3,4,75,18.75,1.125,750000,fast,1851.75
"""
ROWS = list(csv.reader(CLEAN.splitlines()))
VALUES = {
    "epoch": [1, 2, 3],
    "num_episodes": [10, 8, 4],
    SCORE: [-20.5, 1250.5, 18.75],
    "mean_q": [np.nan, 1.25e-5, 1.125],
    "step": [250_000, 500_000, 750_000],
    "seconds": [612.25, 1230.5, 1851.75],
}


def read(content, notices=None):
    path = Path("results.csv")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with logged(notices):
        return as_log(read_table(path, SCORE, RESULT_COLUMNS))


def saved(rows=ROWS, cell=str, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(map(cell, row) for row in rows[1:])])
    return text.getvalue()


def with_decimal_comma(text):
    return text.replace(".", ",")


def with_thousands(text):
    return f"{float(text):,}".removesuffix(".0") if text[:1].isdigit() else text


def in_german(text):
    return with_thousands(text).translate(str.maketrans(".,", ",."))


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": saved(cell=with_decimal_comma, delimiter=";"),
    "semicolons and decimal points": saved(delimiter=";"),
    "quoted decimal commas": saved(cell=with_decimal_comma),
    "tabs": saved(delimiter="\t"),
    "thousands": saved(cell=with_thousands),
    "German thousands": saved(cell=in_german, delimiter=";"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,,\n"),
    "a title in Latin-1": "Résultats; Pong, 2015\n\n".encode("latin-1") + CLEAN.encode(),
    "capitals": CLEAN.upper(),
    "words": CLEAN.replace("reward_per_epoch", "Reward per epoch").replace(",", ", "),
    "other columns first": saved([["", *reversed(row)] for row in ROWS]),
    "sorted by score": saved([ROWS[index] for index in (0, 2, 3, 1)]),
    "two logs joined": saved(ROWS[:2]) + saved([ROWS[0], *ROWS[2:]]),
    "a mean below the table": CLEAN + ",,,416.25,,,,\n",
    "a fork's name for the score": CLEAN.replace("reward_per_epoch", "reward_per_episode"),
    "both names": saved([[*ROWS[0], "reward_per_episode"], *([*row, "7"] for row in ROWS[1:])]),
    "an error in a column that is not read": CLEAN.replace("10004", "#DIV/0!"),
    "no last line end": CLEAN.rstrip(),
    "half a last line": CLEAN + "4,5,90,1",
    "half a last line, saved by an editor": CLEAN + "4,5,90,1\n\n",
    "half a last cell": CLEAN + "4,5,90,18,1.5,1000000,fast,24",
    "zeros after a power cut": CLEAN + "\0" * 100,
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_log_as_people_save_it_reads_as_the_clean_one(content):
    np.testing.assert_equal(read(content), VALUES)
    rows = read_rows(Path("results.csv"), list(VALUES))
    columns = {name: np.array([row[name] for row in rows], float) for name in VALUES}
    np.testing.assert_equal(columns, VALUES)


@pytest.mark.parametrize("cell", ["#DIV/0!", "#WERT!", "-", "diverged"])
@pytest.mark.parametrize("rows_before", [0, 5000])
def test_an_unreadable_cell_beside_the_score_counts_as_empty_and_is_named(cell, rows_before):
    rows = "".join(f"{epoch},2.5,0.125\n" for epoch in range(rows_before))
    notices = []
    log = read(f"epoch,{SCORE},mean_q\n{rows}8000,3,{cell}\n8001,4,0.5\n", notices)
    np.testing.assert_equal((log[SCORE][-2:], log["mean_q"][-2:]), ([3, 4], [np.nan, 0.5]))
    (notice,) = notices
    assert f"line {rows_before + 2} of results.csv: mean_q is {cell!r}" in notice


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("reward_per_epoch", "score"), "reward_per_epoch; .*total_reward, score, "),
        (CLEAN.replace("total_reward", "Step"), "two columns named step"),
        (CLEAN.replace("18.75", "18,75"), "line 4 .* has 9 cells, but the header has 8"),
        (CLEAN.replace("18.75", "#DIV/0!"), "line 4 .*: reward_per_epoch is '#DIV/0!'"),
        (CLEAN + "Total,,,3,,,,\n", "line 5 .*: epoch is 'Total', which is not a whole number"),
        ("epoch\treward_per_epoch\n1\t1,250\n", "line 2 .* 1,250 may mark decimals or thousands"),
        ("epoch,reward_per_epoch\n" + "1,2.5\n" * 20_000 + "2,x\n", "line 20002 .* is 'x'"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_named(content, cause):
    with pytest.raises(BadInputError, match=cause):
        read(content)


def test_a_log_cut_at_any_byte_gives_no_wrong_value_in_silence():
    for size in range(CLEAN.index("\n"), len(CLEAN)):
        notices = []
        log = read(CLEAN[:size], notices)
        assert len(log.get(SCORE, ())) >= CLEAN[:size].count("\n") - 1
        for name, column in log.items():
            is_doubted = name == "seconds" and "seconds may be cut short" in "".join(notices)
            sure = column[: len(column) - is_doubted]
            np.testing.assert_equal(sure, VALUES[name][: len(sure)])


@given(
    st.lists(st.floats(-1e15, 1e15).map(lambda x: f"{x:.10g}"), min_size=1, max_size=5),
    st.sampled_from([(",", str), (";", with_decimal_comma), ("\t", str)]),
)
def test_any_score_survives(scores, form):
    rows = [["epoch", SCORE], *([str(epoch), text] for epoch, text in enumerate(scores, 1))]
    log = read(saved(rows, cell=form[1], delimiter=form[0]))
    np.testing.assert_allclose(log[SCORE], list(map(float, scores)), rtol=1e-9, atol=1e-300)


@given(st.text('0123456789,;."e-\n\r \0', max_size=40))
def test_rubbish_below_a_header_is_read_or_refused_by_name(rubbish):
    try:
        log = read("epoch,reward_per_epoch\n" + rubbish)
    except BadInputError as error:
        assert "results.csv" in str(error)
    else:
        assert len({len(column) for column in log.values()}) <= 1


@pytest.mark.parametrize(
    ("more_columns", "cells", "seconds"),
    [
        ("mean_q", "0.5", None),
        ("best_reward,mean_q,mean_q_considered", "9,0.5,7", None),
        ("mean_q, epoch time, total time", "0.5,30,90", [90]),
    ],
)
def test_the_columns_of_deep_q_rl_and_its_forks(more_columns, cells, seconds):
    log = read(
        f"epoch,num_episodes,total_reward,reward_per_epoch,{more_columns}\n3,2,8,4,{cells}\n"
    )
    np.testing.assert_equal((log[SCORE], log["mean_q"], log.get("seconds")), ([4], [0.5], seconds))


def test_a_long_log_is_thinned_to_means_that_skip_empty_cells():
    losses = np.tile([1.0, np.nan, 3.0, 5.0], 200)
    thin = thinned({"step": np.arange(800.0), "mean_loss": losses})
    assert thin["mean_loss"].tolist() == [3] * 200
    assert (thin["step"][0], thin["episode"][0], thin["episode"][-1]) == (1.5, 2.5, 798.5)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_config_as_people_save_it(line_end):
    lines = ["\ufeff# Pong", "", "Learning-Rate = 0.001", "", 'ROM = "pong"']
    Path("a.toml").write_bytes(line_end.join(lines).encode())
    assert read_config(Path("a.toml")) == {"learning_rate": 0.001, "rom": "pong"}


@pytest.mark.parametrize("line", ["discount = 0,99", "discount;0,99", "My Pong run", 'rom = "po'])
def test_a_faulty_line_of_a_config_is_quoted(line):
    Path("a.toml").write_text(f"seed = 1\n{line}")
    with pytest.raises(BadInputError, match="not valid TOML") as refusal:
        read_config(Path("a.toml"))
    assert repr(line) in str(refusal.value)


def test_a_spreadsheets_minus_and_spaces_between_thousands():
    rows = "".join(f"{epoch};\u22121\u00a0234,5;20\u202f000\n" for epoch in range(1, 20_000))
    Path("results.csv").write_text("epoch;reward_per_epoch;step\n" + rows, encoding="utf-8")
    log = as_log(read_table(Path("results.csv"), "epoch", ("reward_per_epoch", "step")))
    assert [set(column) for column in log.values()] == [{-1234.5}, {20_000}]
