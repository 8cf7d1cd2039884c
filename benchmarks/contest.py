"""Timing several programs fairly on a machine whose speed drifts.

Each contestant has a process of its own, which lives for the whole contest. They take short turns,
one at a time, so that a slow minute falls on all alike.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from unittest import mock

import psutil


class ContestOver(BaseException):
    """Not an Exception, so that it passes through whatever is being timed."""


class Clock:
    """A contestant calls `tick` as it works. That blocks whenever it is another's turn."""

    def __init__(self, referee: Connection) -> None:
        self._referee = referee
        self.warm_up_steps = 0
        self.notes: dict[str, float] = {}
        self._steps, self._turn_seconds, self._began = 0.0, 0.0, 0.0

    def tick(self, steps: float = 1) -> None:
        self.notes.setdefault("first step", time.time())
        self._steps += steps
        seconds = time.perf_counter() - self._began
        if seconds >= self._turn_seconds and (self._began or self._steps > self.warm_up_steps):
            self._referee.send((self._steps / seconds, self.notes))
            self._turn_seconds = self._referee.recv()
            if not self._turn_seconds:
                raise ContestOver
            self._steps, self._began = 0, time.perf_counter()


@dataclasses.dataclass
class Result:
    start_up_seconds: float = 0.0
    peak_bytes: int = 0  # resident, in all its processes
    rates: list[float] = dataclasses.field(default_factory=list)  # steps a second, in each turn
    notes: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    def ratio(self, other: "Result") -> str:
        """Return the median of each repetition's ratio, with the spread."""
        ratios = [ours / theirs for ours, theirs in zip(self.rates, other.rates, strict=True)]
        return f"{statistics.median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"


def hold(
    contestants: Mapping[str, Callable[[Clock], None]],
    repetitions: int,
    turn_seconds: float,
    variables: Callable[[str], Mapping[str, str]] = lambda name: {},
) -> dict[str, Result]:
    """`variables` gives a contestant's own environment variables."""
    spawn, results, lines, processes = multiprocessing.get_context("spawn"), {}, {}, {}
    try:
        for name, work in contestants.items():
            lines[name], far_end = spawn.Pipe()
            processes[name] = spawn.Process(target=_compete, args=(work, far_end))
            started_at = time.time()
            with mock.patch.dict(os.environ, variables(name)):
                processes[name].start()
            far_end.close()
            results[name] = Result(_report(name, lines[name])[1]["first step"] - started_at)
        for _ in range(repetitions):
            for name, result in results.items():
                time.sleep(0.05)  # for the work that the last contestant still had in flight
                lines[name].send(turn_seconds)
                rate, result.notes = _report(name, lines[name])
                result.rates.append(rate)
                result.peak_bytes = max(result.peak_bytes, _resident_bytes(processes[name].pid))
    finally:
        for line in lines.values():
            with contextlib.suppress(OSError):
                line.send(0)
        for process in processes.values():
            process.join()
    return results


def usable_cores() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0)) if affinity else list(range(os.cpu_count() or 1))


def _compete(work: Callable[[Clock], None], referee: Connection) -> None:
    with contextlib.suppress(ContestOver):
        work(Clock(referee))


def _report(name: str, line: Connection) -> tuple[float, dict[str, float]]:
    """A contestant's rate and notes, once its turn is over."""
    try:
        return line.recv()
    except EOFError:
        raise SystemExit(f"The contestant {name!r} ended before the contest did.") from None


def _resident_bytes(pid: int | None) -> int:
    process = psutil.Process(pid)
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
