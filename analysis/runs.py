"""What plots and reports know of a run."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from glueq.storage.log_reader import Log

SCORE = "reward_per_epoch"
RESULT_COLUMNS = (
    *("epoch", "step", "frames", "seconds"),
    *(SCORE, "mean_q", "standard_error", "num_episodes", "capped_episodes"),
)
LEARNING_COLUMNS = ("step", "frames", "seconds", "mean_loss", "epsilon", "score", "length")

_MAX_LEARNING_POINTS = 200


@dataclasses.dataclass(eq=False)
class RunData:
    name: str
    path: Path
    environment: str  # empty where nothing says
    results: Log
    learning: Log
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # what decides the learning
    hardware: dict[str, Any] = dataclasses.field(default_factory=dict)  # the settings that do not
    seed: int | None = None
    finished: bool | None = None
    protocol: str = ""  # Atari's, by name
    rules: dict[str, Any] = dataclasses.field(default_factory=dict)  # what decides a game's score
    references: dict[str, float] = dataclasses.field(default_factory=dict)

    def tests(self, *names: str) -> list[np.ndarray]:
        """These columns of `results.csv`, over the rows that have all of them."""
        return columns_of(self.results, *names)

    def last(self, name: str) -> float | None:
        """The column's value in the last test."""
        values = self.tests(name, SCORE)[0]
        return float(values[-1]) if len(values) else None

    @property
    def truncated_games(self) -> str:
        """Such as "3 of 4", if the frame cap stopped games of the last test. Else empty."""
        capped, games = self.last("capped_episodes"), self.last("num_episodes")
        return f"{capped:.0f} of {games:.0f}" if capped and games else ""

    def normalised(self, score: float) -> float:
        """For a run with `references`: 0 is random play and 1 the human tester."""
        random, human = self.references["random"], self.references["human"]
        return (score - random) / (human - random)


def columns_of(log: Log, *names: str) -> list[np.ndarray]:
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
