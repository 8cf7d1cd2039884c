"""Child processes that cannot outlive their launcher.

Each child's standard input is a pipe from the launcher: its lifeline. Lines on it carry requests
to stop, and its end tells the child that the launcher died. None of this needs POSIX signals.

An agent or environment leads a process group of its own. So Ctrl-C misses the simulators that it
starts, which the run needs until it has saved, and ending the group leaves none of them behind.
"""

import atexit
import contextlib
import dataclasses
import faulthandler
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec

from glueq.common.errors import PeerLostError
from glueq.common.isolation import own_process_group
from glueq.common.stopping import StopRequest
from glueq.storage.temporary import temporary_folder
from glueq.terminal import say

STOP_GRACE_SECONDS = 60.0
"""How long a run that was asked to stop may take to save before it is killed."""

_IDLE_SECONDS = 5.0  # how long a dismissed child may go without running the user's code
_STALLED_SECONDS = 40.0  # a stop that took this long was held up by a role that could not say so
_POLL_SECONDS = 0.02
_MAX_INTERRUPTIONS = 6
_HANDOVER_VARIABLE = "GLUEQ_HANDOVER"
_SHOW_STACK = getattr(signal, "SIGUSR2", None)
# Huge pages for the heap, which each update sweeps through. glibc reads this only at start-up.
_AGENT_DEFAULTS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Handover(msgspec.Struct):
    """What a child reads from a file in the launcher's folder: it may not fit a command line."""

    flags: list[str] = []
    import_path: Sequence[str] = ()
    registration: str = ""  # the JSON of a Gymnasium id that the launcher's program registered


@dataclasses.dataclass
class Child:
    role: str
    process: subprocess.Popen[bytes]
    runs_user_code: bool
    handover: Path  # which the child touches while the user's code runs, once it is to stop

    def tell(self, line: str) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):
            self.process.stdin.write(f"{line}\n".encode())

    def death(self) -> str | None:
        status = self.process.poll()
        if status is None:
            return None
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"the {self.role} is gone: its process {how}"

    def wait_while_busy(self) -> None:
        """Closing many simulators may take long. The child itself ends a call that stalls."""
        idle_polls, last_busy_at = 0, 0
        while self.process.poll() is None and idle_polls * _POLL_SECONDS < _IDLE_SECONDS:
            time.sleep(_POLL_SECONDS)
            idle_polls += 1
            with contextlib.suppress(OSError):
                if (busy_at := self.handover.stat().st_mtime_ns) != last_busy_at:
                    idle_polls, last_busy_at = 0, busy_at

    def show_stack(self) -> None:
        """This works even while compiled code holds the child's interpreter lock."""
        if _SHOW_STACK is not None and self.process.poll() is None:
            say(f"glueq: the run was slow to stop, and the {self.role} is at:", sys.stderr)
            self.process.send_signal(_SHOW_STACK)
            time.sleep(10 * _POLL_SECONDS)

    def kill(self) -> None:
        with self.process as process:
            if self.role != "experiment" and hasattr(os, "killpg"):
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()


class Children:
    """Its private `folder` holds the socket, and the notes that the experiment leaves."""

    def __enter__(self) -> Self:
        self._resources = contextlib.ExitStack()
        self.folder = self._resources.enter_context(temporary_folder())
        self._children: list[Child] = []
        self._asked_to_stop_at = math.inf
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            is_stalled = time.monotonic() - self._asked_to_stop_at > _STALLED_SECONDS
            for child in self._children:
                if is_stalled and child.role != "experiment":
                    child.show_stack()
                if child.runs_user_code:
                    self._resources.callback(child.kill)
                    child.tell("stop TERM\nlost the run is over")
                else:  # glueq's own roles have nothing to tidy
                    child.kill()
            for child in self._children:
                child.wait_while_busy()

    def start(
        self,
        role: str,
        arguments: Sequence[str],
        runs_user_code: bool = False,
        handover: Handover | None = None,
    ) -> Child:
        path = self.folder / f"handover-{len(self._children)}"
        path.write_bytes(msgspec.msgpack.encode(handover or Handover()))
        # A fresh interpreter, never a fork; -P keeps the user's files from shadowing modules.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "glueq", role, *arguments],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=(_AGENT_DEFAULTS if role == "agent" else {})
            | os.environ
            | {_HANDOVER_VARIABLE: str(path)},
            **({} if role == "experiment" else own_process_group()),
        )
        self._children.append(Child(role, process, runs_user_code, path))
        return self._children[-1]

    def ask_to_stop(self, signal_name: str) -> None:
        self._asked_to_stop_at = time.monotonic()
        for child in self._children:
            child.tell(f"stop {signal_name}")

    def first_death(self) -> str | None:
        """What became of the first agent or environment that is no longer running."""
        deaths = (child.death() for child in self._children if child.role != "experiment")
        return next(filter(None, deaths), None)

    def note(self, name: str) -> str | None:
        path = self.folder / name
        return path.read_text(encoding="utf-8") if path.exists() else None


class Lifeline:
    """A child's end."""

    def __init__(self, handover: Path) -> None:
        self.folder = handover.parent
        self.cut = False
        self.handover = msgspec.msgpack.decode(handover.read_bytes(), type=Handover)
        self._handover_path = handover
        self._is_busy = False

    @classmethod
    def attach(cls, stop: StopRequest) -> Self | None:
        """None in a process that the user started."""
        path = os.environ.pop(_HANDOVER_VARIABLE, None)
        if path is None:
            return None
        try:
            lifeline = cls(Path(path))
        except OSError:  # the launcher died, and its folder has been removed
            sys.exit(1)
        sys.path += [each for each in lifeline.handover.import_path if each not in sys.path]
        if _SHOW_STACK is not None:
            faulthandler.register(_SHOW_STACK, all_threads=False)
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may print too
        stop.on_busy = lifeline._report_busy
        atexit.register(lambda: _end_own_group() if lifeline.cut else None)
        # Moved off standard input, where users' code might read it.
        pipe = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=lifeline._listen, args=(pipe, stop), daemon=True).start()
        return lifeline

    def leave_note(self, name: str, text: str) -> None:
        with contextlib.suppress(OSError):
            partial = self.folder / f"{name}.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(self.folder / name)

    def _report_busy(self, interruptions: int) -> None:
        if interruptions > _MAX_INTERRUPTIONS:  # compiled code that never comes back to Python
            _exit_now()
        self._is_busy = True
        with contextlib.suppress(OSError):
            os.utime(self._handover_path)

    def _listen(self, pipe: int, stop: StopRequest) -> None:
        for line in os.fdopen(pipe, "rb", buffering=0):
            verb, _, detail = line.decode().strip().partition(" ")
            if verb == "stop":
                stop.request(detail)
            else:
                stop.abandon(PeerLostError(detail))
        self.cut = True
        stop.request("TERM")
        time.sleep(STOP_GRACE_SECONDS)
        while self._is_busy:
            self._is_busy = False
            time.sleep(_IDLE_SECONDS)
        _exit_now()


def _end_own_group() -> None:
    """With no launcher to do it, end this role and whatever the user's code has left running."""
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os.killpg(0, signal.SIGKILL)


def _exit_now() -> None:
    _end_own_group()
    os._exit(1)
