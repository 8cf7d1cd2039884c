"""`glueq.Run`: what a run recorded, read from its folder or, if it wrote none, from memory."""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from glueq.common.errors import BadInputError, did_you_mean

if TYPE_CHECKING:
    from glueq.storage.network_file import NetworkFile
    from glueq.storage.run_folder import RunStore


class Metric(NamedTuple):
    """A logged series: the training steps at which it was measured, and its values."""

    steps: list[int]
    values: list[float]


class Run:
    """`Run(folder)` opens any run, even one that is still going.

    It can be passed wherever a network's path is expected.

    With `write="logs"` or `write="nothing"`, the one that `train` returns holds the best network
    itself. With the latter, `path` is None.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, _store: "RunStore | None" = None
    ) -> None:
        self._given = None if path is None else Path(path).expanduser()
        self._absolute = self._given and self._given.absolute()
        self._store = _store

    @property
    def path(self) -> Path | None:
        """The run folder as it was named, or in full once the working folder has changed."""
        has_moved = self._given and self._given.absolute() != self._absolute
        return self._absolute if has_moved else self._given

    def __repr__(self) -> str:
        return f"Run({self.path and str(self.path)!r})"

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Run) and None is not self._absolute == other._absolute
        )

    def __hash__(self) -> int:
        return hash(self._absolute)

    def __fspath__(self) -> str:
        if self.path is None:
            raise BadInputError('the run has no folder, since it had write="nothing"')
        return os.fspath(self.path)

    @property
    def results(self) -> list[dict[str, Any]]:
        """A dictionary for each evaluation, with the columns of `results.csv`."""
        return [{name: _parse_cell(row[name]) for name in row} for row in self._rows("results.csv")]

    def metrics(self, phase: str = "train") -> dict[str, Metric]:
        """Every metric of the phase, "train" or "test", by name."""
        from glueq.storage.logs import LOGS_WITH_METRICS, MAIN_LOGS, metrics_in

        if phase.lower() not in MAIN_LOGS:
            raise BadInputError(f"a phase is train or test, not {phase!r}")
        found: dict[str, Metric] = {}
        for log_name in LOGS_WITH_METRICS:
            for row in self._rows(log_name):
                for its_phase, name, value in metrics_in(log_name, row):
                    if its_phase == phase.lower():
                        metric = found.setdefault(name, Metric([], []))
                        metric.steps.append(int(row["step"]))
                        metric.values.append(value)
        return found

    def metric(self, name: str, phase: str = "train") -> Metric:
        """The training steps at which it was measured, and its values."""
        found = self.metrics(phase)
        if name not in found:
            hint = did_you_mean(name, found) or f"; it has {', '.join(found) or 'none'}"
            raise BadInputError(f"the run has no {phase} metric {name!r}{hint}")
        return found[name]

    @property
    def statistics(self) -> dict[str, Any]:
        """Totals and rates of training, and the scores of its episodes and evaluations.

        - `steps`, `frames` and `episodes` count this run's training, up to its last whole episode
          if it is still going or was interrupted.
        - `seconds` includes evaluations, saves and all resumes. `steps_per_second`,
          `frames_per_second` and `episodes_per_minute` are over that time.
        - `mean_score`, `best_score` and `last_score` are of the training episodes, and
          `mean_test_score`, `best_test_score` and `last_test_score` of the evaluations. Each is
          None if there were none.
        """
        record, scores = self._record(), []
        totals: dict[str, Any] = {"steps": 0, "frames": 0, "seconds": 0.0}
        for row in self._rows("learning.csv"):
            scores.append(float(row["score"]))
            steps = int(row["step"]) - record.get("first_step", 0)
            totals = {
                "steps": steps,
                "frames": int(row["frames"]),
                "seconds": float(row["seconds"]),
            }
        totals = record.get("totals", totals) | {"episodes": len(scores)}
        seconds = totals["seconds"] or float("inf")
        totals["steps_per_second"] = totals["steps"] / seconds
        totals["frames_per_second"] = totals["frames"] / seconds
        totals["episodes_per_minute"] = 60 * len(scores) / seconds
        tests = [float(row["reward_per_epoch"]) for row in self._rows("results.csv")]
        for name, values in (("score", scores), ("test_score", tests)):
            totals[f"mean_{name}"] = statistics.fmean(values) if values else None
            totals[f"best_{name}"] = max(values, default=None)
            totals[f"last_{name}"] = values[-1] if values else None
        return totals

    def _best_network(self) -> "NetworkFile":
        from glueq.storage.network_file import read_network

        if self._store is not None and self._store.unwritten_network is not None:
            return self._store.unwritten_network
        if self.path is None:
            raise BadInputError("the run's agent gave no network")
        return read_network(self.path)

    def _record(self) -> dict[str, Any]:
        from glueq.storage.run_folder import holds_run, read_record

        if self.path is None:
            return self._store.record if self._store else {}
        return read_record(self.path) if holds_run(self.path) else {}

    def _rows(self, log_name: str) -> Iterator[dict[str, str]]:
        from glueq.storage.logs import LogFile, plain_text, rows_of
        from glueq.storage.run_folder import RunStore

        if self.path is None and self._store is not None:
            content = self._store.logs[log_name].file.read()
        elif Path(self, "results.csv").is_file():
            content = LogFile(Path(self, log_name)).read()
        else:
            raise BadInputError(f"{self.path} is no run folder: it has no results.csv")
        path, columns = (self.path or Path()) / log_name, RunStore().logs[log_name].columns
        for row in rows_of(path, content, columns):
            yield row | {"name": plain_text(row["name"])} if "name" in row else row


def _parse_cell(text: str) -> int | float | str | None:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text or None
