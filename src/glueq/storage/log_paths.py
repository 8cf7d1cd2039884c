"""Where a log's record lies, and which of its two files a reader should open."""

from pathlib import Path

MAX_LOG_BYTES = 4 * 2**30

_FOLDER_NAME = ".logs"


def record_path(log: Path) -> Path:
    """The record of the CSV file `log`."""
    return log.parent / _FOLDER_NAME / f"{log.stem}.record"


def behind_path(log: Path) -> Path:
    """An empty file, which exists while the CSV file refuses rows that the record has."""
    return record_path(log).with_suffix(".behind")


def path_to_read(log: Path) -> Path:
    """The CSV file, or its record while the CSV file is waiting for rows."""
    return record_path(log) if behind_path(log).exists() else log
