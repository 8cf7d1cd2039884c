"""A run is safe from an environment's child processes, failures, stalls and process-wide state."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from unruly import TABLE

import glueq
from glueq import progress
from glueq.experiment import callbacks

from plugin_support import command, evaluate, write
from support import ROOT, flags, outcome, processes_in, started, train_in_process, wait_until

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.fixture(autouse=True)
def draw_no_figures(monkeypatch):
    monkeypatch.setattr("glueq.launch.policy_export.export_if_tabular", lambda *_: None)


def unruly(name):
    return f"{ROOT}/tests/unruly.py:{name}"


def train_flags(name, **settings):
    return ["train", *flags(env=unruly(name), run_dir="run", **TABLE | settings)]


@pytest.fixture
def count_closed(tmp_path, monkeypatch):
    log = write(tmp_path / "closed")
    monkeypatch.setenv("CLOSED", str(log))
    return lambda: len(log.read_text().split())


@posix_only
@pytest.mark.parametrize(
    ("name", "to", "transport", "env"),
    [
        ("SIGINT", "group", "zeromq", "Piped"),
        ("SIGINT", "group", "in-process", "Piped"),
        ("SIGINT", "group", "in-process", "SavedPiped"),
        ("SIGTERM", "all", "zeromq", "Piped"),
    ],
)
def test_a_signal_that_reaches_for_the_simulator_still_saves(tmp_path, name, to, transport, env):
    arguments = train_flags(env, transport=transport, steps_per_epoch=10**9, test_length=0)
    with started(*arguments, start_new_session=True) as launcher:
        wait_until(lambda: Path("run/learning.csv").exists() and glueq.Run("run").metrics())
        everyone = [launcher, *psutil.Process(launcher.pid).children(recursive=True)]
        for pid in [-launcher.pid] if to == "group" else [each.pid for each in everyone]:
            os.kill(pid, getattr(signal, name))
        error = launcher.communicate(timeout=100)[1]
    lines = [line for line in error.splitlines() if "--episodes-per-epoch" not in line]
    assert (launcher.returncode, len(lines)) == (128 + getattr(signal, name), 1), error
    assert "and saved" in error
    assert processes_in(tmp_path) == []

    steps = glueq.Run("run").statistics["steps"] + 50
    calm = TABLE | {"steps_per_epoch": 10**9, "test_length": 0, "max_steps": steps}
    train_in_process(resume="run", max_steps=steps)
    assert outcome("run") == outcome(train_in_process(env=unruly("Coin"), **calm))


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_simulator_can_be_terminated():
    assert train_in_process(env=unruly("Forked"), **TABLE).statistics["steps"] == 200


@posix_only
def test_an_environment_that_takes_the_signal_handlers_does_not_keep_them(request):
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt, match="and saved"):
        train_in_process(env=unruly("Deaf"), **TABLE | {"steps_per_epoch": 10**9})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("how", "transport", "status"),
    [("raises", "in-process", 1), ("gives_nan", "in-process", 2), ("dies", "zeromq", 1)],
)
def test_a_failure_keeps_the_network_so_far_and_the_run_goes_on_exactly(
    how, transport, status, capfd
):
    ended = command(*train_flags("Mishap", transport=transport, env_arg=f"how={how}"))
    assert ended.status == status
    assert "The network so far is run/network_file_1.pkl" in ended.err + capfd.readouterr().err
    write("mended")
    assert evaluate("run")["training_steps"] == 58  # 29 steps of each copy
    train_in_process(resume="run")
    assert outcome("run") == outcome(train_in_process(env=unruly("Coin"), **TABLE))


def test_every_copy_is_closed_however_long_that_takes(count_closed, monkeypatch):
    monkeypatch.setattr("glueq.launch.processes._IDLE_SECONDS", 3)
    arguments = {"how": "raises", "closing_seconds": 1}
    with pytest.raises(Exception, match="the simulator crashed"):
        glueq.train(env=unruly("Mishap"), env_arg=arguments, **TABLE | {"num_envs": 5})
    assert count_closed() == 5


def test_a_copy_that_fails_to_close_keeps_no_other_open(count_closed):
    ended = command(*train_flags("FailsToClose", transport="in-process", test_envs=1))
    assert "the port is stuck" in ended.err
    assert count_closed() == 3


@posix_only
@pytest.mark.parametrize("transport", ["zeromq", "in-process"])
def test_a_stall_is_named_with_its_stack_and_does_not_hold_up_a_stop(transport, count_closed):
    with started(*train_flags("Mishap", transport=transport, env_arg="how=hangs")) as launcher:
        assert any("the environment has not returned from step" in x for x in launcher.stderr)
        while "time.sleep(600)" not in (line := launcher.stderr.readline()):
            assert "unruly.py" in line or line.startswith("    ")
        launcher.terminate()
        error = launcher.communicate(timeout=100)[1]
    assert launcher.returncode == 143
    assert "the environment has not returned from step" in error
    assert "The network so far is" in error
    assert "the agent's progress is saved" in error
    assert count_closed() == 2


def test_progress_moves_during_a_test_game_that_never_ends(monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    monkeypatch.setattr(callbacks, "PROGRESS_SECONDS", 0)
    settings = TABLE | {"steps_per_epoch": 2, "test_envs": 1, "test_frame_cap": 50}
    env = f"{ROOT}/tests/toys.py:Treadmill"
    ended = command("train", *flags(env=env, transport="in-process", **settings))
    assert all(f"epoch 1: {steps} steps, 0 episodes over" in ended.out for steps in range(2, 50))


@pytest.mark.parametrize("transport", ["zeromq", "in-process"])
def test_an_environment_meets_none_of_our_flags_and_moves_none_of_our_files(tmp_path, transport):
    assets = write(tmp_path / "assets" / "level.txt").parent
    ended = command(*train_flags("Wanderer", transport=transport, env_arg=f"assets={assets}"))
    assert ended.status == 0, ended.err
    assert command("record", "run", "--episodes=1", "--out=played").status == 0
    assert Path.cwd() == tmp_path
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["assets", "played", "run"]
    assert [path.name for path in assets.iterdir()] == ["level.txt"]


@pytest.mark.parametrize("run_dir", ["r", None])
def test_the_callers_working_folder_is_left_alone(tmp_path, monkeypatch, run_dir):
    monkeypatch.setattr(sys, "argv", ["script.py", "--size=4"])
    arguments = {"assets": write(tmp_path / "assets" / "level.txt").parent}

    class Rover(glueq.Callback):
        def on_training_start(self, progress):
            os.chdir("assets")

    settings = TABLE | {"env_arg": arguments, "run_dir": run_dir, "callbacks": Rover()}
    run = train_in_process(env=unruly("Wanderer"), **settings)
    assert Path.cwd() == tmp_path
    assert run.path.resolve().is_relative_to(tmp_path / (run_dir or "results"))
    os.chdir("assets")
    assert len(run.results) == 1


def test_a_run_that_loses_all_its_files_once_can_be_resumed():
    class Cleaner(glueq.Callback):
        def on_epoch_start(self, progress):
            for path in Path("run").rglob("?*.*") if progress.epoch == 2 else ():
                path.unlink()

    settings = TABLE | {"env": unruly("Coin"), "epochs": 3}
    train_in_process(**settings | {"epochs": 2}, run_dir="run", callbacks=Cleaner())
    resumed, calm = train_in_process(resume="run", epochs=3), train_in_process(**settings)
    assert outcome(resumed)["network_file_3.pkl"] == outcome(calm)["network_file_3.pkl"]
    # The first evaluation ends during the second epoch, so its row comes after the loss.
    assert [row["epoch"] for row in resumed.results] == [1, 2, 3]


@posix_only
def test_the_next_run_removes_a_killed_runs_temporary_folder_and_no_other(tmp_path, monkeypatch):
    temporary = write(tmp_path / "t" / "glueq-notes" / "mine.txt").parent.parent
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    arguments = train_flags("Coin", transport="in-process", steps_per_epoch=10**9)
    with started(*arguments) as launcher:
        wait_until(Path("run/learning.csv").exists)
        train_in_process(env=unruly("Coin"), **TABLE)
        assert len(list(temporary.iterdir())) == 2
        launcher.kill()
    train_in_process(env=unruly("Coin"), **TABLE)
    assert [path.name for path in temporary.iterdir()] == ["glueq-notes"]
