"""What runs on Ray's workers: a task for each run, and one board that they all report to."""

import contextlib
import dataclasses
import os
import platform
import secrets
import subprocess
import time
from pathlib import Path
from typing import Any

from glueq.common.errors import GlueqError
from glueq.common.lifeline import start_child
from glueq.launch.processes import AGENT_VARIABLES, STOP_GRACE_SECONDS
from glueq.storage import run_folder
from glueq.storage.locks import LOCK_NAME, is_held
from glueq.sweeps.folder import SweepFolder

_REPORT_SECONDS = 1.0
_SILENCE_SECONDS = 10.0  # after which a run no longer counts as running
_LOCK_SECONDS = 2 * STOP_GRACE_SECONDS  # NFS keeps a dead host's locks for 90 seconds
TERMINATED = 143


class RunLostError(GlueqError):
    """Something other than the sweep ended the run, so Ray is to try it again."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What a worker needs to start one run."""

    name: str
    folder: SweepFolder
    has_checkpoints: bool
    working_dir: Path
    variables: dict[str, str | None]  # of the environment; None removes one


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One try at a run, on one node."""

    host: str
    token: str  # tells it from the run's earlier attempts


class Board:
    """Knows which runs are going, and passes on the request to stop.

    All that it knows is repeated each second, so Ray may restart it at any time.
    """

    def __init__(self) -> None:
        self._stopping = False
        self._pruned: set[str] = set()
        self._heard: dict[str, tuple[Attempt, float]] = {}

    def may_go_on(self, name: str, attempt: Attempt) -> bool:
        self._heard[name] = attempt, time.monotonic()
        return not (self._stopping or name in self._pruned)

    def running(self, stop: bool, pruned: set[str]) -> dict[str, Attempt]:
        self._stopping |= stop
        self._pruned |= pruned
        since = time.monotonic() - _SILENCE_SECONDS
        return {name: attempt for name, (attempt, at) in self._heard.items() if at > since}


def train(job: Job, board: Any) -> int:
    """Start the run or go on with it, and return its exit status."""
    run_dir, request = job.folder.run(job.name), job.folder.request(job.name)
    attempt = Attempt(platform.node(), secrets.token_hex(8))

    def may_go_on() -> bool:
        # Not ray.get, during which Ray would give this run's cores to another.
        return board.may_go_on.remote(job.name, attempt).future().result()

    if not request.exists():
        raise GlueqError(
            f"the node {attempt.host} does not see {request}; all nodes must share the "
            "sweep's folder, at the same path"
        )
    going = may_go_on()
    # The processes of a lost worker may still be saving.
    deadline = time.monotonic() + _LOCK_SECONDS
    while going and is_in_use(run_dir) and time.monotonic() < deadline:
        time.sleep(_REPORT_SECONDS / 4)
        going = may_go_on()
    if not going:
        return TERMINATED
    if not job.has_checkpoints and run_folder.holds_run(run_dir):
        job.folder.set_aside(job.name)

    with _launch(job) as process:  # leaving it closes the run's lifeline, and waits
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_REPORT_SECONDS)
            if not (going := may_go_on()):
                assert process.stdin is not None
                process.stdin.close()
    was_ended = process.returncode < 0 or process.returncode == TERMINATED
    if was_ended and going:
        raise RunLostError(f"the run was ended from outside, on {attempt.host}")
    return TERMINATED if was_ended else process.returncode


def gpu_bytes() -> int:
    """The memory of this node's smallest GPU."""
    from glueq.agent.compute import smallest_gpu_bytes

    return smallest_gpu_bytes()


def is_in_use(run_dir: Path) -> bool:
    """Whether a process holds the run folder's lock."""
    return is_held(run_dir / LOCK_NAME)


def _launch(job: Job) -> subprocess.Popen[bytes]:
    flags = [f"--config={job.folder.request(job.name)}", f"--run-dir={job.folder.run(job.name)}"]
    # With --transport in-process, this process is the agent's.
    variables = {**AGENT_VARIABLES, **os.environ, **job.variables, "PYTHONIOENCODING": "utf-8"}
    with job.folder.log(job.name).open("ab") as log:
        return start_child(
            ["-m", "glueq", "train", "--resume=auto", *flags],
            {name: value for name, value in variables.items() if value is not None},
            stdout=log,
            stderr=log,
            cwd=job.working_dir if job.working_dir.is_dir() else None,
            start_new_session=True,  # Ray kills a dead worker's process group before it can save
        )
