"""What a tracker must do, and what it is given."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

PROJECT = "glueq"
"""W&B's project and MLflow's experiment, unless their own variables name another."""

Ending: TypeAlias = Literal["finished", "stopped", "failed"]

Address: TypeAlias = dict[str, str]
"""What a tracker needs to find a tracked run again. The run folder keeps it."""


class Point(NamedTuple):
    name: str  # such as train/score
    step: int
    value: float


@dataclasses.dataclass(frozen=True)
class TrackedRun:
    folder: Path
    config: dict[str, Any]


class Tracker(abc.ABC):
    """A constructor only imports its library. Any call may raise, and may then be repeated."""

    title: str
    hint = ""  # where to look at the run, once it has started

    def __init__(self, run: TrackedRun) -> None:
        self.run = run

    def start(self, earlier: Address) -> Address:
        """Continue the tracked run at `earlier` if there is one, or else begin one."""
        return {}

    @abc.abstractmethod
    def log(self, points: Sequence[Point]) -> None: ...

    def finish(self, ending: Ending, video: Path | None) -> None:  # noqa: B027 (optional)
        pass
