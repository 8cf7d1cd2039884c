"""Timing several programs fairly on a machine whose speed drifts.

Each contestant has a process of its own, and all are pinned to the same cores. They take short
turns, one at a time, so that a slow minute falls on all alike.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil


class ContestOver(BaseException):
    """Not an Exception, so that it passes through whatever is being timed."""


class ContestantError(Exception):
    """A contestant failed. The message ends with what it last wrote."""


class Clock:
    """A contestant calls `tick` as it works. That blocks whenever it is another's turn.

    A turn times whole periods, such as PPO's rollouts. One untimed period comes first, since work
    that was in flight at the end of the last turn has been finished for free.
    """

    def __init__(self, referee: Connection, counts_cpu_time: bool) -> None:
        self.warm_up_steps, self.period_steps = 0, 1
        self._referee = referee
        self._now = _cpu_seconds if counts_cpu_time else time.time
        self._steps, self._next_reading_step, self._turn_seconds = 0, 0, 0.0
        self._first_step_at: float | None = None
        self._began: tuple[float, float, int] | None = None

    def tick(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps < self._next_reading_step:
            return
        self._next_reading_step = self._steps + self.period_steps
        if not self._turn_seconds:
            self._first_step_at = self._first_step_at or self._now()
            if self._steps >= self.warm_up_steps:
                self._report(self._first_step_at)
        elif self._began is None:
            self._began = time.perf_counter() + self._turn_seconds, self._now(), self._steps
        elif time.perf_counter() >= self._began[0]:
            _, began_at, first_step = self._began
            self._report((self._steps - first_step) / (self._now() - began_at))

    def _report(self, figure: float) -> None:
        self._referee.send(figure)
        self._turn_seconds, self._began = self._referee.recv(), None
        if not self._turn_seconds:
            raise ContestOver


Job = Callable[[Clock], None]


@dataclasses.dataclass
class Result:
    start_up_seconds: float = 0.0
    peak_bytes: int = 0  # resident, summed over its processes
    rates: list[float] = dataclasses.field(default_factory=list)  # steps a second, in each turn

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    def ratio(self, other: "Result") -> str:
        """Return the median of each repetition's ratio, with the spread."""
        ratios = [ours / theirs for ours, theirs in zip(self.rates, other.rates, strict=True)]
        return f"{statistics.median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"


@dataclasses.dataclass(frozen=True)
class Rules:
    folder: Path  # the contestants' working folder
    cores: int = 0  # 0 for all
    repetitions: int = 3
    turn_seconds: float = 1.0
    counts_cpu_time: bool = False


def hold(
    jobs: Mapping[str, Job], rules: Rules, pythons: Mapping[str, str] | None = None
) -> dict[str, Result]:
    """Time steady work. `pythons` gives some jobs another Python.

    Jobs with Pythons of their own start one by one, so that their start-up times mean something.
    The rest start side by side on different cores, to save time.
    """
    cores = usable_cores()
    with contextlib.ExitStack() as stack:
        contestants = []
        for number, (name, job) in enumerate(jobs.items()):
            shift = 0 if pythons else number * rules.cores % len(cores)
            own_cores = (cores[shift:] + cores[:shift])[: rules.cores or None]
            contestant = _Contestant(name, job, rules, own_cores, (pythons or {}).get(name))
            contestants.append(stack.enter_context(contextlib.closing(contestant)))
            if pythons:
                contestant.await_warm_up()
        for contestant in contestants:
            if not pythons:
                contestant.await_warm_up()
            contestant.pin(cores[: rules.cores or None])
        for contestant in contestants * rules.repetitions:
            contestant.take_turn()
    return {contestant.name: contestant.result for contestant in contestants}


def race(jobs: Mapping[str, Job], rules: Rules) -> dict[str, Result]:
    """Time each job from a fresh Python's start to its first tick. A rate is one over that time."""
    results = {name: Result() for name in jobs}
    for name in [*jobs] * rules.repetitions:
        contestant = _Contestant(name, jobs[name], rules, usable_cores()[: rules.cores or None])
        with contextlib.closing(contestant):
            contestant.await_warm_up()
        results[name].rates.append(1 / contestant.result.start_up_seconds)
    return results


def add_options(parser: argparse.ArgumentParser, repetitions: int, turn_seconds: float) -> None:
    """Add the flags that every contest takes."""
    parser.add_argument("--repetitions", type=int, default=repetitions)
    parser.add_argument("--turn-seconds", type=float, default=turn_seconds)
    parser.add_argument(
        "--cpu-time", action="store_true", help="count CPU seconds, for a machine that is busy"
    )
    parser.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a keyword for glueq's training, such as num_envs=4; repeatable",
    )


def usable_cores() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0)) if affinity else list(range(os.cpu_count() or 1))


def _setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    with contextlib.suppress(tomllib.TOMLDecodeError):
        value = tomllib.loads(f"value = {value}")["value"]
    return name.replace("-", "_"), value


class _Contestant:
    """The referee's handle on one job's process."""

    def __init__(
        self, name: str, job: Job, rules: Rules, cores: Sequence[int], python: str | None = None
    ) -> None:
        self.name, self.result, self._rules = name, Result(), rules
        self._line, far_end = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (see close)
        self._started_at = 0.0 if rules.counts_cpu_time else time.time()
        # Not through multiprocessing, which would give another Python the path of this one.
        self._process = subprocess.Popen(
            [python or sys.executable, Path(__file__).absolute(), str(far_end.fileno())],
            pass_fds=[far_end.fileno()],
            cwd=rules.folder,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )
        far_end.close()
        self.pin(cores)  # before it has a job, whose libraries count the cores as they load
        self._line.send((job, rules.counts_cpu_time))

    def pin(self, cores: Sequence[int]) -> None:
        if hasattr(os, "sched_setaffinity"):
            for process in _family(self._process.pid):
                with contextlib.suppress(psutil.NoSuchProcess):
                    for thread in process.threads():
                        with contextlib.suppress(ProcessLookupError):
                            os.sched_setaffinity(thread.id, cores)

    def await_warm_up(self) -> None:
        self.result.start_up_seconds = self._receive() - self._started_at

    def take_turn(self) -> None:
        self._line.send(self._rules.turn_seconds)
        self.result.rates.append(self._receive())
        family = _family(self._process.pid)
        self.result.peak_bytes = max(self.result.peak_bytes, sum(map(_peak_bytes, family)))
        _await_rest(self._process.pid)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._line.send(0)
        self._process.wait()
        self._line.close()
        self._output.close()

    def _receive(self) -> float:
        try:
            return self._line.recv()
        except (EOFError, ConnectionError):
            self._process.wait()
            self._output.seek(0)
            said = self._output.read()[-2000:]
            raise ContestantError(f"{self.name or 'glueq'} ended early:\n{said}") from None


def _family(pid: int | None = None) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def _cpu_seconds(pid: int | None = None) -> float:
    """Of a process and all its descendants, whether they are alive or not."""
    seconds = 0.0
    for process in _family(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            is_own = process.pid == os.getpid()  # which has a finer clock
            seconds += time.process_time() if is_own else used.user + used.system
            seconds += used.children_user + used.children_system
    return seconds


def _await_rest(pid: int) -> None:
    """Wait until the work that it had in flight is done, or for two seconds."""
    for _ in range(50):
        before = _cpu_seconds(pid)
        time.sleep(0.04)
        if _cpu_seconds(pid) - before < 0.005:
            return


def _peak_bytes(process: psutil.Process) -> int:
    """Only Linux keeps the peak. Elsewhere this is the present size."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return 1024 * int(found[1])
    return process.memory_info().rss


def _compete(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    referee = Connection(descriptor)
    job, counts_cpu_time = referee.recv()
    with contextlib.suppress(ContestOver):
        job(Clock(referee, counts_cpu_time))


if __name__ == "__main__":
    _compete(int(sys.argv[1]))
