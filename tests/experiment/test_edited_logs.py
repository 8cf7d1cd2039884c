"""A run goes on, and loses no row, after a spreadsheet has saved its logs."""

import csv
import io
import shutil
from pathlib import Path

import pytest

import glueq
from glueq.common.errors import BadInputError

from support import ROOT, outcome, train_in_process

DICE = {
    "env": "glueq/Catch-v0",
    "agent": f"{ROOT}/tests/toys.py:Dice",
    "steps_per_epoch": 30,
    "test_length": 20,
}
LOGS = "results.csv", "learning.csv", "actions.csv"


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


SAVES = {
    "crlf and bom": lambda rows: "\ufeff" + as_text(rows),
    "semicolons": lambda rows: as_text(rows, delimiter=";").replace(".", ","),
    "minus signs": lambda rows: as_text(rows).replace(",-", ",\u2212"),
    "quoted": lambda rows: as_text(rows, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "no last line end": lambda rows: as_text(rows, lineterminator="\n").rstrip(),
    "sorted downwards": lambda rows: as_text([rows[0], *rows[:0:-1]], lineterminator="\n"),
    "title, gaps and notes": lambda rows: as_text(
        [["My run"], [], *([*row[::-1], "note"] for row in rows), [""] * 5]
    ),
}


def resave(run, how, names=LOGS):
    for path in (Path(run, name) for name in names):
        rows = list(csv.reader(path.read_text().splitlines()))
        path.write_bytes(SAVES[how](rows).encode())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One whose logs have gone an epoch past its checkpoint, as after a kill; and its whole."""
    folder = tmp_path_factory.mktemp("runs")
    train_in_process(**DICE, epochs=2, run_dir=folder / "killed")
    whole = train_in_process(**DICE, epochs=3, run_dir=folder / "whole")
    for name in LOGS:
        shutil.copy(whole.path / name, folder / "killed")
    return folder / "killed", whole


@pytest.mark.parametrize("how", SAVES)
def test_a_resume_keeps_each_row_once(runs, how):
    killed, whole = runs
    resave(shutil.copytree(killed, "run"), how)
    edited = Path("run/results.csv").read_bytes()
    assert glueq.Run("run").results == whole.results
    assert outcome(train_in_process(resume="run", epochs=3)) == outcome(whole)
    if how != "no last line end":  # which changes only rows that the resume drops
        assert Path("run/results.csv.edited1").read_bytes() == edited


def test_saving_them_in_mid_run_loses_none(runs):
    class Spreadsheet(glueq.Callback):
        def on_epoch_end(self, progress, result):
            if progress.epoch == 1:
                resave("run", "semicolons")

    train_in_process(**DICE, epochs=2, run_dir="run", callbacks=Spreadsheet())
    assert outcome(train_in_process(resume="run", epochs=3)) == outcome(runs[1])


@pytest.mark.parametrize("how", ["crlf and bom", "semicolons"])
def test_a_run_of_version_1_keeps_its_rows(how):
    before = outcome(shutil.copytree(ROOT / "tests/data/formats/run-v1", "run"))
    resave("run", how)
    after = outcome(train_in_process(resume="run", epochs=3, max_steps=601))
    assert [after[name] for name in LOGS] == [before[name] for name in LOGS]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[: text.index("\n2,")], "has lost rows"),
        (lambda text: text.replace("mean_q", "other"), "has lost its column mean_q"),
        (lambda text: text.replace("\n1,", "\nfirst,"), "line 2 of .* epoch is 'first'"),
    ],
)
def test_a_log_that_has_lost_something_is_named_and_left_alone(runs, edit, cause):
    log = Path(shutil.copytree(runs[0], "run"), "results.csv")
    log.write_text(text := edit(log.read_text()))
    with pytest.raises(BadInputError, match=cause):
        train_in_process(resume="run", epochs=3)
    assert log.read_text() == text
