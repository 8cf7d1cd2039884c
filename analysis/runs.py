"""What plots and reports know of a run."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from glueq.storage.log_reader import Log

SCORE = "reward_per_epoch"
RESULT_COLUMNS = (
    *("epoch", "step", "frames", "seconds"),
    *(SCORE, "mean_q", "standard_error", "num_episodes", "capped_episodes"),
    "best_reward",
)
LEARNING_COLUMNS = ("step", "frames", "seconds", "mean_loss", "epsilon", "score", "length")

_MAX_LEARNING_POINTS = 200
_FRAME_TOLERANCE = 0.02  # epochs that count episodes end at slightly different frames


@dataclasses.dataclass(eq=False)
class RunData:
    """One run's settings and logs. The long logs are read only if a figure needs them."""

    name: str
    path: Path
    environment: str  # empty where nothing says
    results: Log
    read_learning: Callable[[], Log] = dict
    read_metrics: Callable[[], dict[str, Log]] = dict
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # what decides the learning
    hardware: dict[str, Any] = dataclasses.field(default_factory=dict)  # the settings that do not
    seed: int | None = None
    finished: bool | None = None
    protocol: str = ""  # Atari's, by name
    rules: dict[str, Any] = dataclasses.field(default_factory=dict)  # what decides a game's score
    references: dict[str, float] = dataclasses.field(default_factory=dict)
    sweep: Path | None = None  # the one that named its arm
    arm: str = ""
    label: str = ""  # the user's

    @functools.cached_property
    def learning(self) -> Log:
        return self.read_learning()

    @functools.cached_property
    def metrics(self) -> dict[str, Log]:
        """The agent's and the environment's own, as `PHASE/NAME`. Each has a column `value`."""
        return self.read_metrics()

    @functools.cached_property
    def evaluated_at(self) -> np.ndarray | None:
        """The frames of each row of `results`; None if the log counts only epochs.

        As in the papers, they are steps × frame skip, without the no-ops that start each game.
        """
        if "step" in self.results and self.settings:
            frames = self.results["step"] * self.settings["frame_skip"]
        else:
            frames = self.results.get("frames", np.array([np.nan]))
        return None if np.isnan(frames).any() else frames

    @property
    def suite(self) -> str:
        """Atari's games are aggregated. Any other environment stands alone."""
        return "Atari" if self.protocol or self.references else self.environment

    @property
    def last_frames(self) -> float:
        """Those of the last evaluation, or 0 if they are unknown."""
        return 0 if self.evaluated_at is None else float(self.evaluated_at[-1])

    @property
    def scores(self) -> np.ndarray:
        """Each evaluation's, or NaN."""
        return self.results.get(SCORE, np.full(len(self.results.get("epoch", ())), np.nan))

    def rows_at(self, frames: float | None) -> list[int]:
        """The evaluation at those frames, or the two around them, or none. None is the last."""
        if frames is None or self.evaluated_at is None:
            return [len(self.scores) - 1]
        nearest = int(np.abs(self.evaluated_at - frames).argmin())
        if same_frames(self.evaluated_at[nearest], frames):
            return [nearest]
        after = int(np.searchsorted(self.evaluated_at, frames))
        return [after - 1, after] if 0 < after < len(self.scores) else []

    def score_at(self, frames: float | None) -> float | None:
        """None if no evaluation is there or on either side; NaN if that one has no score."""
        rows = self.rows_at(frames)
        if len(rows) < 2:
            return float(self.scores[rows[0]]) if rows else None
        assert frames is not None and self.evaluated_at is not None
        return float(np.interp(frames, self.evaluated_at[rows], self.scores[rows]))

    def last(self, name: str) -> float | None:
        """The column's value in the last evaluation."""
        column = self.results.get(name)
        return None if column is None or np.isnan(column[-1]) else float(column[-1])

    @property
    def truncated_games(self) -> str:
        """Such as "3 of 4", if the frame cap stopped games of the last test. Else empty."""
        capped, games = self.last("capped_episodes"), self.last("num_episodes")
        return f"{capped:.0f} of {games:.0f}" if capped and games else ""

    def normalised(self, score: Any) -> Any:
        """For a run with `references`: 0 is random play and 1 the human tester."""
        random, human = self.references["random"], self.references["human"]
        return (score - random) / (human - random)


def same_frames(first: Any, second: float) -> Any:
    """`first` may be an array."""
    return abs(first - second) <= _FRAME_TOLERANCE * second


def columns_of(log: Log, *names: str) -> list[np.ndarray]:
    """These columns, over the rows that have all of them."""
    if not log.keys() >= set(names):
        return [np.empty(0) for _ in names]
    whole = ~np.isnan([log[name] for name in names]).any(axis=0)
    return [log[name][whole] for name in names]


def thinned(learning: Log) -> Log:
    """Means over runs of consecutive episodes, with their number as the column `episode`."""
    if not learning:
        return {}
    rows = len(next(iter(learning.values())))
    starts = np.linspace(0, rows, min(rows, _MAX_LEARNING_POINTS) + 1).astype(int)
    means = {"episode": (starts[:-1] + starts[1:] + 1) / 2}
    for name, column in learning.items():
        present = ~np.isnan(column)
        totals = np.add.reduceat(np.where(present, column, 0), starts[:-1])
        counts = np.add.reduceat(present, starts[:-1], dtype=np.int64)
        means[name] = np.where(counts, totals / np.maximum(counts, 1), np.nan)
    return means
