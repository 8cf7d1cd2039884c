"""A run goes on, and loses no row, whatever a spreadsheet does to its logs."""

import csv
import errno
import io
import os
import shutil
from pathlib import Path

import pytest

import glueq
from glueq.common.errors import BadInputError

from support import ROOT, logged, outcome, train_in_process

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
    killed = train_in_process(**DICE, epochs=2, run_dir=folder / "killed").path
    later = train_in_process(resume=shutil.copytree(killed, folder / "later"), epochs=3).path
    shutil.copytree(later / ".logs", killed / ".logs", dirs_exist_ok=True)
    for name in LOGS:
        shutil.copy(later / name, killed)
    return killed, train_in_process(**DICE, epochs=3, run_dir=folder / "whole")


def test_a_resume_sets_no_untouched_log_aside(runs):
    shutil.copytree(runs[0], "run")
    assert outcome(train_in_process(resume="run", epochs=3)) == outcome(runs[1])
    assert not list(Path("run").glob("*.edited*"))


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("how", SAVES)
def test_a_resume_keeps_each_row_once(runs, how, has_record):
    killed, whole = runs
    resave(shutil.copytree(killed, "run"), how)
    if not has_record:
        shutil.rmtree("run/.logs")
    edited = Path("run/results.csv").read_bytes()
    assert glueq.Run("run").results == glueq.Run(killed).results
    assert glueq.Run("run").to_pandas().equals(glueq.Run(killed).to_pandas())
    assert outcome(train_in_process(resume="run", epochs=3)) == outcome(whole)
    if how != "no last line end":  # which changes only rows that the resume drops
        assert Path("run/results.csv.edited1").read_bytes() == edited


def test_saving_them_in_mid_run_loses_none(runs):
    class Spreadsheet(glueq.Callback):
        def on_epoch_end(self, progress, result):
            if progress.epoch == 1:
                resave("run", "semicolons")

    train_in_process(**DICE, epochs=2, run_dir="run", callbacks=Spreadsheet())
    assert ";" in Path("run/results.csv.edited1").read_text()
    assert outcome(train_in_process(resume="run", epochs=3)) == outcome(runs[1])


@pytest.mark.parametrize("pattern", ["*.csv", ".logs/*"])
def test_deleting_the_logs_or_their_records_in_mid_run_loses_none(runs, pattern):
    class Tidier(glueq.Callback):
        def on_epoch_end(self, progress, result):
            for path in Path("run").glob(pattern) if progress.epoch == 1 else ():
                path.unlink()

    run = train_in_process(**DICE, epochs=3, run_dir="run", callbacks=Tidier())
    assert outcome(run) == outcome(runs[1])


class Excel(glueq.Callback):
    """Has the logs open from the first epoch's end, so that Windows refuses to change them."""

    def __init__(self, monkeypatch, until_epoch):
        self.is_open, self.until_epoch = False, until_epoch
        self.refuse(monkeypatch, Path, "open", lambda mode="r", *_, **__: "r" not in mode)
        self.refuse(monkeypatch, Path, "rename")
        self.refuse(monkeypatch, os, "truncate")

    def refuse(self, monkeypatch, owner, name, is_change=lambda *_: True):
        original = getattr(owner, name)

        def refusing(path, *arguments, **options):
            if self.is_open and Path(path).name in LOGS and is_change(*arguments, **options):
                raise PermissionError(errno.EACCES, "Permission denied")
            return original(path, *arguments, **options)

        monkeypatch.setattr(owner, name, refusing)

    def on_epoch_end(self, progress, result):
        self.is_open = progress.epoch < self.until_epoch


def test_rows_that_an_open_log_refuses_arrive_later(runs, monkeypatch):
    run = train_in_process(**DICE, epochs=3, run_dir="run", callbacks=Excel(monkeypatch, 2))
    assert outcome(run) == outcome(runs[1])


def test_a_log_that_is_open_until_the_end_gets_its_rows_from_a_resume(runs, monkeypatch):
    excel = Excel(monkeypatch, 9)
    with logged() as notices:
        run = train_in_process(**DICE, epochs=3, run_dir="run", callbacks=excel)
    assert any("results.csv still lacks rows" in notice for notice in notices)
    assert outcome(run) != outcome(runs[1])
    assert run.metrics("test") == runs[1].metrics("test")
    excel.is_open = False
    assert outcome(train_in_process(resume="run")) == outcome(runs[1])


def test_a_resume_goes_on_while_an_edited_log_is_open(runs, monkeypatch):
    resave(shutil.copytree(runs[0], "run"), "semicolons")
    excel = Excel(monkeypatch, 3)
    excel.is_open = True
    assert outcome(train_in_process(resume="run", epochs=3, callbacks=excel)) == outcome(runs[1])
    assert ";" in Path("run/results.csv.edited1").read_text()


@pytest.mark.parametrize("how", ["crlf and bom", "semicolons"])
def test_a_run_of_version_1_keeps_its_rows(how):
    before = outcome(shutil.copytree(ROOT / "tests/data/formats/run-v1", "run"))
    resave("run", how)
    after = outcome(train_in_process(resume="run", epochs=3, max_steps=601))
    assert after["results.csv"].pop()["step"] == "601"
    assert [after[name] for name in LOGS] == [before[name] for name in LOGS]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[: text.index("\n2,")], "has lost rows"),
        (lambda text: text.replace("mean_q", "other"), "has lost its column mean_q"),
        (lambda text: text.replace("\n1,", "\nfirst,"), "line 2 of .* epoch is 'first'"),
    ],
)
def test_a_log_that_has_lost_something_needs_its_record(runs, edit, cause):
    log = Path(shutil.copytree(runs[0], "run"), "results.csv")
    log.write_text(text := edit(log.read_text()))
    Path("run/.logs").rename("records")
    with pytest.raises(BadInputError, match=cause):
        train_in_process(resume="run", epochs=3)
    assert log.read_text() == text

    Path("records").rename("run/.logs")
    assert outcome(train_in_process(resume="run", epochs=3)) == outcome(runs[1])
