"""Learners as processes: deaths, pauses, signals, sockets and torchrun."""

import concurrent.futures
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import glueq
from glueq.cli import main
from glueq.common.errors import RoleFailedError

from support import (
    ROOT,
    flags,
    processes_in,
    started,
    train_in_process,
    wait_until,
)

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals"),
]

PAIR = {
    "env": "glueq/GridWorld-2x2-v0",
    "epochs": 1,
    "steps_per_epoch": 200,
    "test_length": 0,
    "replay_start_size": 40,
    "batch_size": 7,
    "device": "cpu",
    "learners": 2,
}
ENDLESS = PAIR | {"steps_per_epoch": 10**9}
KILLED = "learner 1 is gone: its process was killed by signal 9"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Where the rendezvous is made. The name is short, since sockets go there too."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def learner_in(folder):
    for process in processes_in(folder):
        try:
            if "glueq.agent.backends.distributed" in process.cmdline():
                return process
        except psutil.Error:
            continue
    return None


def log_size():
    log = Path("run/learning.csv")
    return log.stat().st_size if log.exists() else 0


def wait_for_progress():
    size = log_size()
    wait_until(lambda: log_size() > size + 1000)


def test_a_run_outlives_a_pause_and_two_kills_and_then_saves(tmp_path, temporary, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    arguments = flags(**ENDLESS, run_dir="run", max_restarts=2)
    with started("train", *arguments, start_new_session=True) as launcher:
        wait_for_progress()
        learner = learner_in(tmp_path)
        sockets = learner.net_connections() + learner.parent().net_connections()
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}

        learner.suspend()
        time.sleep(1)
        learner.resume()
        wait_for_progress()
        learner.kill()
        assert KILLED in launcher.stderr.readline()

        second = wait_until(lambda: (new := learner_in(tmp_path)) != learner and new)
        second.parent().kill()
        wait_until(lambda: second not in processes_in(tmp_path), seconds=30)

        third = wait_until(lambda: learner_in(tmp_path))
        wait_until(third.net_connections)
        wait_for_progress()
        third.terminate()  # as a job scheduler does
        os.killpg(launcher.pid, signal.SIGTERM)
        error = launcher.communicate(timeout=50)[1]
    assert launcher.returncode == 143
    assert "restart 2 of at most 2" in error
    assert "stopped by TERM, and saved" in error
    assert "Traceback" not in error
    assert processes_in(tmp_path) == []
    assert list(temporary.glob("glueq*")) == []


def test_a_learner_that_dies_while_starting_is_named(tmp_path, temporary):
    with concurrent.futures.ThreadPoolExecutor() as beside:
        beside.submit(lambda: wait_until(lambda: learner_in(tmp_path), seconds=30).kill())
        with pytest.raises(RoleFailedError, match=KILLED):
            train_in_process(**PAIR)
    assert list(tmp_path.iterdir()) == list(temporary.glob("glueq*")) == []


def test_a_learner_that_dies_while_no_update_is_due_is_named(tmp_path):
    class Kill(glueq.Callback):
        def on_training_start(self, progress):
            learner_in(tmp_path).kill()

    never_learns = {"replay_start_size": 10**7, "max_history": 10**7}
    with pytest.raises(RoleFailedError, match=KILLED):
        train_in_process(**ENDLESS | never_learns, callbacks=[Kill()])


def test_an_exception_in_another_learner_comes_with_its_traceback(tmp_path):
    Path("mine.py").write_text(
        "def loss(batch, online, target):\n"
        "    assert len(batch.actions) == 3, 'too many'\n"
        "    return online(batch.states)[:, 0], batch.rewards, {}\n"
    )
    with pytest.raises(RoleFailedError, match=r"(?s)in learner 1, .*mine.py.*too many"):
        train_in_process(**PAIR, loss="mine.py:loss")
    assert processes_in(tmp_path) == []


@pytest.fixture
def torchrun():
    """Its store listens on every interface, so it gets a network namespace with only loopback."""
    if shutil.which("unshare") and shutil.which("ip"):
        for options in (["--net"], ["--net", "--map-root-user"]):
            words = ["unshare", *options, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
            if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
                return [*words, sys.executable, "-m", "torch.distributed.run"]
    pytest.skip("torchrun is only started in a network namespace, which needs unshare and ip")


def test_it_starts_under_torchrun(torchrun, tmp_path):
    settings = PAIR | {"loss": f"{ROOT}/examples/munchausen.py:loss"}
    del settings["learners"]
    command = ["--nproc-per-node=2", "-m", "glueq", "train", *flags(**settings, run_dir="run")]
    with started(*command, program=torchrun) as launcher:
        output, error = launcher.communicate()
    assert launcher.returncode == 0, error
    assert "among 2 learners" in output
    shared, alone = (
        glueq.load_network(run / "network_file_1.pkl").q_values(np.arange(4))
        for run in (Path("run"), train_in_process(**settings).path)
    )
    assert shared == pytest.approx(alone, abs=1e-4)
    assert processes_in(tmp_path) == []


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--learners=3", "--learners is 3, but torchrun started 2"),
        ("--max-restarts=1", "give --max-restarts to torchrun"),
    ],
)
def test_flags_that_contradict_torchrun_are_refused(monkeypatch, capsys, flag, message):
    worker = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "0"}
    monkeypatch.setattr(os, "environ", os.environ | worker)
    assert main(["train", flag]) == 2
    assert message in capsys.readouterr().err
