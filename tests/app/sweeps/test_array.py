"""A sweep as a scheduler's array: one command for each run, where Ray is not installed."""

import contextlib
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from glueq.cli import main
from glueq.sweeps.folder import SweepFolder

from support import flags, outcome, read_csv, started, train_in_process, wait_until

TABLE = {"env": "FrozenLake-v1", "agent": "tabular", "epochs": 1, "steps_per_epoch": 100}
TABLE |= {"test_episodes": 2, "evaluation_episodes": 1, "transport": "in-process"}
SWEEP = ["sweep", "--run-dir=my out", *flags(**TABLE), "--seeds=1,2", "--discount=0.5,0.9"]


@pytest.fixture(autouse=True)
def without_ray(monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setitem(sys.modules, "ray", None)


def test_the_printed_commands_run_at_once_and_make_an_ordinary_sweep(capsys):
    assert main([*SWEEP, "--print-commands"]) == 0
    commands = capsys.readouterr().out.splitlines()
    assert not Path("my out").exists()
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(started(program=shlex.split(each))) for each in commands]
        errors = [task.communicate()[1] for task in tasks]
    assert [task.returncode for task in tasks] == [0] * 4, errors
    arms = ["discount=0.5", "discount=0.9"]
    assert sorted(row["arm"] for row in read_csv("my out/arms.csv")) == sorted(arms * 2)
    alone = train_in_process(**TABLE, seed=2, discount=0.9)
    assert outcome("my out/runs/discount=0.9_FrozenLake-v1_seed2") == outcome(alone)

    assert main([*SWEEP, "--index=3"]) == main(SWEEP) == 0
    assert "4 done already" in capsys.readouterr().out
    assert [row["status"] for row in read_csv("my out/summary.csv")] == ["finished"] * 4
    assert all(arm in Path("my out/report.html").read_text() for arm in arms)
    assert main([*SWEEP, "--seeds=1-3"]) == 2
    assert "a sweep with 2 runs to train needs the ray extra" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="no TERM")
def test_a_task_saves_on_term_and_the_same_command_goes_on():
    task = [*SWEEP, "--index=0", "--steps-per-epoch=1000000000"]
    with started(*task) as first:
        log = Path("my out/runs/discount=0.5_FrozenLake-v1_seed1/learning.csv")
        wait_until(lambda: (log.exists() and read_csv(log)) or first.poll())
        first.send_signal(signal.SIGTERM)
        assert first.wait() == 143
    assert main([*task, "--max-minutes=0.0001"]) == 0
    assert "going on from step" in next(Path("my out/logs").iterdir()).read_text()


def test_a_task_whose_run_fails_says_why(capsys):
    Path("bad.py").write_text("def wrap(env):\n    env.step = lambda _: 1 / 0\n    return env\n")
    assert main([*SWEEP, "--wrapper=bad.py:wrap", "--index=1"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_task_stays_out_of_a_folder_that_a_whole_sweep_holds(capsys):
    with SweepFolder(Path("my out")).held():
        assert main([*SWEEP, "--index=0"]) == 2
    assert "in use by a sweep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--index=4"], "--index takes 0 to 3 for this sweep, not 4"),
        (["--index=-1"], "not -1"),
        (["--index="], "--index: invalid int"),
        (["--index=0", "--dry-run"], "not allowed with"),
        (["--print-commands", "--trials=3"], "a fixed list of runs"),
        (["--index=0", "--ray-address=auto"], "--ray-address is for a sweep on Ray"),
    ],
)
def test_a_task_that_cannot_work_is_refused_and_leaves_nothing(arguments, message, capsys):
    assert main([*SWEEP, *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("my out").exists()
