"""A run's CSV logs and their metrics. They only grow, so a checkpoint notes only their lengths."""

import csv
import io
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from glueq.common.errors import BadInputError
from glueq.storage import log_layout
from glueq.storage.files import write_atomically, writing

# By phase: the log with rows for each episode or evaluation, and its columns' metrics.
MAIN_LOGS = {"train": "learning.csv", "test": "results.csv"}
METRIC_COLUMNS = {
    "learning.csv": {
        "score": "score",
        "length": "length",
        "mean_loss": "loss",
        "epsilon": "epsilon",
    },
    "results.csv": {
        "reward_per_epoch": "score",
        "best_reward": "best_score",
        "standard_error": "standard_error",
        "num_episodes": "episodes",
        "mean_q": "mean_q",
    },
}
LOGS_WITH_METRICS = (*METRIC_COLUMNS, "metrics.csv", "info.csv")


class EpochRow(NamedTuple):
    """`results.csv`: one evaluation. The first five columns are deep_q_rl's."""

    epoch: int
    num_episodes: int
    total_reward: float
    reward_per_epoch: float  # the mean score of a game, whatever the name says
    mean_q: float | None
    step: int
    frames: int
    best_reward: float
    standard_error: float | None
    capped_episodes: int
    protocol: str
    seconds: float


class EpisodeRow(NamedTuple):
    """`learning.csv`: one training episode. The first two columns are deep_q_rl's."""

    mean_loss: float | None
    epsilon: float | None
    step: int
    score: float
    length: int
    seconds: float
    frames: int


class InfoRow(NamedTuple):
    """`info.csv`: one number that the environment put in `info` during one episode."""

    step: int
    phase: str
    name: str
    mean: float
    last: float


class MetricRow(NamedTuple):
    """`metrics.csv`: one figure of the agent's own, for one training episode.

    A mean over updates has no row for an episode without any.
    """

    step: int
    name: str
    value: float


def action_columns(actions: int) -> list[str]:
    """`actions.csv`: the epoch, and each action's count in training and in evaluation."""
    return ["epoch", *(f"{phase}_a_{n}" for phase in ("tr", "te") for n in range(actions))]


class LogMark(NamedTuple):
    """How far a log had got. A checkpoint of 0.1.0 has the size alone."""

    size_bytes: int = 0
    rows: int | None = None
    crc32: int | None = None


class CsvLog:
    """A log that appends whole rows. The file appears with its first row, or on `touch`."""

    def __init__(self, file: "LogFile | LogInMemory", columns: Sequence[str]) -> None:
        self.file = file
        self.columns = columns
        self.mirror: Callable[[list[dict[str, object]]], None] | None = None  # is shown new rows
        self._size_bytes = self._rows = self._crc32 = 0  # of what it has written

    @property
    def mark(self) -> LogMark:
        return LogMark(self._size_bytes, self._rows, self._crc32)

    def touch(self) -> None:
        self.append()

    def append(self, *rows: Sequence[object]) -> None:
        if isinstance(self.file, LogFile) and self.file.size_bytes != self._size_bytes:
            self._take_over_edits(self.file)
        content = _as_csv(rows if self._size_bytes else [self.columns, *rows])
        self.file.append(content)
        self._size_bytes += len(content)
        self._rows += len(rows)
        self._crc32 = zlib.crc32(content, self._crc32)
        if self.mirror is not None and rows:
            self.mirror([dict(zip(self.columns, row, strict=True)) for row in rows])

    def rewind(self, mark: LogMark) -> None:
        """Drop the rows written since the mark: the run will write them again."""
        file = self.file
        assert isinstance(file, LogFile)
        content = file.read()
        kept = content[: mark.size_bytes]
        if mark.crc32 is None:
            is_as_written = kept.startswith(_as_csv([self.columns])) and kept.endswith(b"\n")
        else:
            is_as_written = zlib.crc32(kept) == mark.crc32
        if not mark.size_bytes or (is_as_written and len(kept) == mark.size_bytes):
            file.truncate(len(kept))
            self._follow(kept, mark.rows)
            return
        lines = self._rewritten_lines(file.path, content) if content else []
        rows = mark.rows
        if rows is None:  # the rows that begin before the mark, however their digits were rounded
            ends = list(itertools.accumulate(map(len, lines)))
            is_cut = len(content) < mark.size_bytes and content.startswith(b"".join(lines))
            rows = len(lines) if is_cut else sum(end < mark.size_bytes for end in ends[:-1])
        if len(lines) <= rows:
            raise BadInputError(
                f"{file.path} is shorter than its checkpoint says: it has lost rows; put the "
                "original back"
            )
        self._replace(file, lines[: rows + 1])

    def _take_over_edits(self, file: "LogFile") -> None:
        """Someone saved the log in mid-run. If it cannot be read now, a resume will say why."""
        content = file.read()
        try:
            self._replace(file, self._rewritten_lines(file.path, content))
        except BadInputError:
            if content and not content.endswith(b"\n"):
                file.append(b"\n")
            self._follow(file.read())

    def _rewritten_lines(self, path: Path, content: bytes) -> list[bytes]:
        """The header and each row, as this class writes them."""
        rows = log_layout.read_rows(path, content, self.columns)
        if missing := [name for name in self.columns if rows and name not in rows[0]]:
            raise BadInputError(f"{path} has lost its column {missing[0]}; put the original back")
        return [_as_csv([row]) for row in (self.columns, *(row.values() for row in rows))]

    def _replace(self, file: "LogFile", lines: list[bytes]) -> None:
        # The edited file may hold notes or formulas of the user's.
        copies = (file.path.with_suffix(f".csv.edited{n}") for n in itertools.count(1))
        write_atomically(next(copy for copy in copies if not copy.exists()), file.read())
        write_atomically(file.path, content := b"".join(lines))
        self._follow(content, len(lines) - 1)

    def _follow(self, content: bytes, rows: int | None = None) -> None:
        self._size_bytes, self._crc32 = len(content), zlib.crc32(content)
        self._rows = max(content.count(b"\n") - 1, 0) if rows is None else rows


class LogInMemory:
    """In place of a `LogFile`, for a run that writes nothing."""

    def __init__(self) -> None:
        self._content = bytearray()

    def append(self, content: bytes) -> None:
        self._content += content

    def read(self) -> bytes:
        return bytes(self._content)


class LogFile:
    """A file that only grows, unbuffered."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size_bytes(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def append(self, content: bytes) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.write(content)

    def read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def sync(self) -> None:
        if self.path.exists():
            with writing(self.path), self.path.open("ab") as file:
                os.fsync(file.fileno())

    def truncate(self, size_bytes: int) -> None:
        if self.path.exists():
            with writing(self.path):
                os.truncate(self.path, size_bytes)


def rows_of(path: Path, content: bytes, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    """A log's whole rows as text, even if a spreadsheet has saved it."""
    if content and not log_layout.looks_unedited(content):
        rows = log_layout.read_rows(path, content, columns)
        content = _as_csv([*rows[:1], *(row.values() for row in rows)])
    return csv.DictReader(io.StringIO(content.decode(), newline=""))


def plain_text(cell: str) -> str:
    """A cell's text as it was before it was made safe for spreadsheets."""
    return cell[1:] if cell == _cell(cell[1:]) else cell


def _as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value


def metrics_in(log_name: str, row: Mapping[str, Any]) -> Iterator[tuple[str, str, float]]:
    """The phase, name and value of each figure in a row, whose cells are numbers or their text."""
    if log_name == "info.csv":
        yield row["phase"], f"info/{row['name']}", float(row["mean"])
    elif log_name == "metrics.csv":
        is_taken = row["name"] in METRIC_COLUMNS["learning.csv"].values()
        yield "train", "agent/" * is_taken + row["name"], float(row["value"])
    else:
        phase = "train" if log_name == MAIN_LOGS["train"] else "test"
        for column, name in METRIC_COLUMNS[log_name].items():
            if row[column] not in (None, ""):
                yield phase, name, float(row[column])
