"""The launcher and its three children: learning, signals, deaths and pauses."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import zmq

import glueq

from support import (
    CATCH,
    GLUEQ,
    ROOT,
    TINY_ATARI,
    flags,
    outcome,
    processes_in,
    run_glueq,
    started,
    train_in_process,
    wait_until,
)

TOYS = ROOT / "tests" / "toys.py"
TOY = flags(env=f"{TOYS}:Treadmill", env_arg="length=50", agent=f"{TOYS}:Dice", test_length=1)
TOY += ["--num-envs=1", "--test-envs=1"]  # as a user's agent needs, or a notice would say so
SHORT = [*TOY, "--epochs=1", "--steps-per-epoch=100"]
ENDLESS = [*TOY, "--steps-per-epoch=1e9", "--run-dir=run"]

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def log_size():
    log = Path("run/learning.csv")
    return log.stat().st_size if log.exists() else 0


def wait_for_progress():
    size = log_size()
    wait_until(lambda: log_size() > size + 100)


def roles_of(launcher):
    return {child.cmdline()[4]: child for child in psutil.Process(launcher.pid).children()}


@contextlib.contextmanager
def running(*arguments, **options):
    with started("train", *(arguments or ENDLESS), **options) as launcher:
        wait_for_progress()
        yield launcher, roles_of(launcher)


def test_launcher_py_learns_a_picture_task_and_its_suggestions_can_be_pasted():
    arguments = flags(
        env="glueq/Catch-v0", epochs=6, steps_per_epoch=2500, test_length=500, target_score=0.95
    )
    result = subprocess.run(
        [sys.executable, ROOT / "launcher.py", *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"Device: +(cpu|cuda)", result.stdout)
    assert "Reached the target of 0.95" in result.stdout
    assert re.search(r"--resume .* --target-score [12]\n", result.stdout)
    command = shlex.split(next(line for line in result.stdout.splitlines() if " eval " in line))
    scored = subprocess.run([*command, "--episodes=100", "--json"], capture_output=True, check=True)
    assert json.loads(scored.stdout)["mean"] > 0.8  # random play scores -0.6


def test_a_seed_gives_the_same_run_in_one_process_or_four():
    settings = TINY_ATARI | {
        "epochs": 1,
        "steps_per_epoch": 200,
        "test_length": 0,
        "frame_cap": 200,
    }
    assert run_glueq("train", *flags(**settings, env_processes=2, run_dir="run")).returncode == 0
    assert outcome("run") == outcome(train_in_process(**settings))
    assert outcome("run") != outcome(train_in_process(**settings, seed=1))


@posix_only
@pytest.mark.parametrize("victim", ["agent", "environment", "experiment"])
def test_a_killed_role_is_named_and_the_rest_exit(tmp_path, victim):
    with running() as (launcher, roles):
        assert set(roles) == {"agent", "environment", "experiment"}
        roles[victim].kill()
        error = launcher.communicate(timeout=30)[1]
    assert (launcher.returncode, error.count("\n")) == (1, 1)
    assert f"the {victim} is gone" in error
    assert processes_in(tmp_path) == []


@posix_only
@pytest.mark.parametrize(
    ("name", "to", "status"),
    [
        ("SIGINT", "group", 130),
        ("SIGTERM", "group", 143),
        ("SIGTERM", "launcher", 143),
        ("SIGHUP", "launcher", 143),
        ("SIGTERM", "agent", 143),
        ("SIGKILL", "launcher", -9),
    ],
)
def test_a_signal_saves_the_run_and_leaves_nothing_behind(tmp_path, name, to, status):
    (tmp_path / "t").mkdir()
    options = {"start_new_session": True, "env": os.environ | {"TMPDIR": str(tmp_path / "t")}}
    with running(**options) as (launcher, roles):
        target = {"group": -launcher.pid, "launcher": launcher.pid}.get(to) or roles[to].pid
        os.kill(target, getattr(signal, name))
        error = launcher.communicate(timeout=30)[1]
        wait_until(lambda: not processes_in(tmp_path), 30)
    assert (launcher.returncode, error.count("\n")) == (status, 1)
    assert "and saved; go on with:" in error
    assert Path("run/checkpoint/000001.json").exists()
    assert list((tmp_path / "t").iterdir()) == []


@posix_only
@pytest.mark.long
def test_the_run_goes_on_under_nohup_after_a_long_pause_and_past_a_slow_role():
    with running(program=["nohup", *GLUEQ], start_new_session=True, stdin=subprocess.DEVNULL) as (
        launcher,
        _,
    ):
        os.killpg(launcher.pid, signal.SIGHUP)
        wait_for_progress()

        os.killpg(launcher.pid, signal.SIGSTOP)
        time.sleep(12)  # beyond every timeout in the transport
        Path("dawdle").write_text("3")
        os.killpg(launcher.pid, signal.SIGCONT)
        wait_until(lambda: not Path("dawdle").exists())
        wait_for_progress()
        assert launcher.poll() is None


@posix_only
def test_a_terminal_shows_a_live_bar_and_closing_it_stops_the_run_as_term_does(tmp_path):
    import pty

    terminal, its_other_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_other_end)
    with started(
        "train", *ENDLESS, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}, **streams
    ) as launcher:
        os.close(its_other_end)
        shown = b""
        while not re.search(rb"\r.*steps +[\d,]+/s +score 50\.0 +[\d:]+ left", shown):
            shown += os.read(terminal, 4096)
        os.close(terminal)
        launcher.send_signal(signal.SIGHUP)
        assert launcher.wait(30) == 143
    assert Path("run/checkpoint/000001.json").exists()
    assert processes_in(tmp_path) == []


def test_four_launches_at_once_share_nothing():
    with contextlib.ExitStack() as stack:
        launchers = [stack.enter_context(started("train", *SHORT)) for _ in range(4)]
        assert [launcher.wait(120) for launcher in launchers] == [0] * 4
    assert [len(outcome(run)["learning.csv"]) for run in Path("results").iterdir()] == [2] * 4


def test_a_program_that_has_used_zeromq_and_torch_can_launch():
    square = torch.ones(300, 300, device="cuda" if torch.cuda.is_available() else "cpu")
    assert (square @ square).max() == 300
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.bind("inproc://mine")
        assert outcome(glueq.train(**CATCH, quiet=True)) == outcome(train_in_process(**CATCH))


def test_a_system_without_ipc_or_posix_signals(tmp_path):
    """As on Windows: loopback TCP, and a stop that travels on the lifelines alone."""
    Path("sitecustomize.py").write_text(
        "import os, signal, zmq\n"
        "zmq.has = lambda feature: False\n"
        "for name in ('SIGHUP', 'SIGKILL', 'SIGSTOP'): vars(signal).pop(name, None)\n"
        "for name in ('fork', 'killpg', 'setsid', 'sched_getaffinity'): vars(os).pop(name, None)\n"
    )
    with running(env=os.environ | {"PYTHONPATH": str(tmp_path)}) as (launcher, roles):
        assert "--address=tcp://127.0.0.1:" in " ".join(roles["agent"].cmdline())
        launcher.terminate()
        launcher.communicate(timeout=30)
    assert Path("run/checkpoint/000001.json").exists()
    assert processes_in(tmp_path) == []


@posix_only
@pytest.mark.long
def test_max_restarts_answers_a_dead_role_and_loses_nothing():
    arguments = [*TOY, "--epochs=10", "--steps-per-epoch=500"]
    with running(*arguments, "--run-dir=run", "--max-restarts=2") as (launcher, roles):
        roles["environment"].kill()
        wait_until(lambda: "restart 1 of" in launcher.stderr.readline())
        wait_until(Path("run/checkpoint/000003.json").exists)
        roles_of(launcher)["experiment"].kill()
        assert "restart 2 of at most 2" in launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 0
    assert (
        run_glueq("train", *arguments, "--run-dir=calm", "--transport=in-process").returncode == 0
    )
    assert outcome("run") == outcome("calm")


@posix_only
@pytest.mark.long
def test_a_short_soak():
    command = [sys.executable, ROOT / "benchmarks" / "soak.py", "--kills=4", "--tasks=relay"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 kills" in result.stdout
