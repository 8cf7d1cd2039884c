"""Run and sweep folders on a file system without flock, held from other hosts."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from glueq.common.errors import BadInputError
from glueq.storage import locks
from glueq.sweeps.folder import SweepFolder

from support import started, train_in_process

fcntl = pytest.importorskip("fcntl")

LEASE_SECONDS = 1.0
TABLE = {"env": "glueq/Tiger-v0", "agent": "random", "steps_per_epoch": 10, "test_episodes": 1}

OTHER_HOST = f"""
import errno, fcntl, pathlib, socket, sys
def flock(*_): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = flock, lambda: "other"
from glueq.storage import locks, run_folder
locks.LEASE_SECONDS = {LEASE_SECONDS}
folder = run_folder.RunFolder(pathlib.Path("out"))
print("held", flush=True)
input()
folder.replace_lost_files()
print("saved")
"""


def lack_flock(monkeypatch, number=errno.ENOSYS):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    # Blind to others' locks, a run would take their temporary folders for abandoned.
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)


def on_another_host():
    return started("-c", OTHER_HOST, program=[sys.executable], stdin=subprocess.PIPE)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_run_resumes_once_its_holder_on_another_host_is_dead(number, monkeypatch):
    lack_flock(monkeypatch, number)
    train_in_process(**TABLE, epochs=1, run_dir="out")
    with on_another_host() as holder:
        assert holder.stdout.readline() == "held\n"
        with pytest.raises(BadInputError, match="in use by a run that is still going"):
            train_in_process(resume="out", epochs=2)
    assert len(train_in_process(resume="out", epochs=2).results) == 2
    assert not list(Path("out").glob("*lease*"))


def test_a_sweep_goes_on_once_its_holder_on_another_host_is_dead(monkeypatch):
    lack_flock(monkeypatch)
    folder = SweepFolder(Path("out"))
    with on_another_host() as holder:
        assert holder.stdout.readline() == "held\n"
        with pytest.raises(BadInputError, match="in use by a sweep"), folder.held():
            pass
    with folder.held():
        assert folder.holds_sweep


def test_a_holder_that_was_paused_and_replaced_ends_without_saving(monkeypatch):
    lack_flock(monkeypatch)
    with on_another_host() as holder:
        assert holder.stdout.readline() == "held\n"
        holder.send_signal(signal.SIGSTOP)
        with locks.locked(Path("out/.lock")):
            holder.send_signal(signal.SIGCONT)
            stdout, stderr = holder.communicate("\n")
    assert (holder.returncode, stdout) == (1, "")
    assert "ends without saving" in stderr


def test_an_empty_lease_that_a_power_cut_left_expires(monkeypatch):
    lack_flock(monkeypatch)
    Path("a.lease").touch()
    lock, began = locks.Lock(Path("a")), time.monotonic()
    assert lock.acquire()
    assert time.monotonic() - began > LEASE_SECONDS
    lock.release()
