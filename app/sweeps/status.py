"""How each run is doing, from what Ray says and what its folder holds."""

import csv
import dataclasses
import os
from pathlib import Path
from typing import Literal, Self

from glueq.storage.logs import rows_of
from glueq.sweeps.folder import SweepFolder
from glueq.sweeps.planning import PlannedRun
from glueq.sweeps.worker import Attempt

State = Literal["waiting", "running", "finished", "pruned", "failed", "stopped"]

_TAIL_BYTES = 2**16


@dataclasses.dataclass
class Status:
    plan: PlannedRun
    folder: SweepFolder
    state: State = "waiting"
    attempt: Attempt | None = None
    error: str = ""
    steps: int = 0
    seconds: float = 0.0
    scores: list[float] = dataclasses.field(default_factory=list)  # of each test
    truncated_games: int = 0  # of the last test
    is_pruned: bool = False  # its trial is over, so it is to save and stop

    @classmethod
    def of(cls, plan: PlannedRun, folder: SweepFolder) -> Self:
        return cls(plan, folder, "finished" if plan.action == "skip" else "waiting")

    @property
    def name(self) -> str:
        return self.plan.run.name

    @property
    def path(self) -> Path:
        return self.folder.run(self.name)

    @property
    def share_done(self) -> float:
        if self.state in ("finished", "pruned"):
            return 1.0
        return min(self.steps / self.plan.last_step, 1.0) if self.plan.last_step else 0.0

    def read_logs(self) -> None:
        """The steps and seconds are those of the last episode or test that has ended."""
        columns = "step", "seconds", "reward_per_epoch", "capped_episodes"
        tests = _numbers(self.path / "results.csv", columns)
        episodes = _numbers(self.path / "learning.csv", ("step", "seconds"), last_only=True)
        self.scores = [test[2] for test in tests]
        self.truncated_games = int(tests[-1][3]) if tests else 0
        step, self.seconds = max((row[:2] for row in tests + episodes), default=(0, 0.0))
        self.steps = int(step)

    def fail(self, exit_status: int) -> None:
        self.state = "failed"
        self.error = _last_error(self.folder.log(self.name)) or f"exit status {exit_status}"


def _numbers(
    path: Path, columns: tuple[str, ...], last_only: bool = False
) -> list[tuple[float, ...]]:
    """Nothing if the file is not there yet, or is being cut back to a checkpoint."""
    try:
        with path.open("rb") as file:
            content = file.readline()
            content += "".join(_tail(path)[1:][-2:]).encode() if last_only else file.read()
        rows = rows_of(path, content, columns)
        return [tuple(float(row[name]) for name in columns) for row in rows]
    except (OSError, ValueError, LookupError, TypeError, csv.Error):
        return []


def _last_error(log: Path) -> str:
    """glueq's last message and, if a traceback follows it, the exception."""
    try:
        lines = [line.rstrip() for line in _tail(log) if line.strip()]
    except OSError:
        return ""
    starts = [n for n, line in enumerate(lines) if line.startswith(("glueq: ", "Traceback"))]
    if not starts:
        return ""
    first, *rest = lines[starts[-1] :]
    if first.startswith("glueq: "):
        return first.removeprefix("glueq: ")
    exception = next((line for line in rest if not line.startswith(" ")), "")
    heading = lines[starts[-1] - 1] if starts[-1] else ""
    is_glueqs = heading.startswith("glueq: ") and heading.endswith(":")
    return f"{heading.removeprefix('glueq: ')} {exception}" if is_glueqs else exception


def _tail(path: Path) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").splitlines(keepends=True)
