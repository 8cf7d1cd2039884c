"""Reading a CSV log by column name: glueq's or deep_q_rl's, growing or saved by a spreadsheet."""

import io
import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pandas
from numpy.typing import NDArray

from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.storage import log_layout
from glueq.storage.files import plain_signs
from glueq.storage.log_layout import Header, NumberStyle

Log: TypeAlias = dict[str, NDArray[np.float64]]
"""Columns of one length, in the order of training. NaN stands for no value."""

MAX_LOG_BYTES = 4 * 2**30

_SAMPLE_BYTES = 2**16
_RISING = ("step", "epoch", "frames", "seconds")


def read_log(path: Path, key: str, wanted: Collection[str]) -> Log:
    """A log's wanted columns that hold a value. The header must name the column `key`."""
    try:
        with path.open("rb") as file:
            columns = _read(path, file, key, wanted)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    log, has_value = {}, np.zeros(1, bool)
    for name, column in columns.items():
        if (finite := np.isfinite(column)).any():
            log[name] = column if finite.all() else np.where(finite, column, np.nan)
            has_value = has_value | finite
    if not has_value.all():
        log = {name: column[has_value] for name, column in log.items()}
    order = next((log[name] for name in _RISING if name in log), None)
    if order is not None and (order[1:] < order[:-1]).any():
        rows = np.argsort(order, kind="stable")
        log = {name: column[rows] for name, column in log.items()}
    return log


def _read(path: Path, file: BinaryIO, key: str, wanted: Collection[str]) -> Log:
    size = os.fstat(file.fileno()).st_size  # what a live run adds from here on is left out
    if size > MAX_LOG_BYTES:
        raise BadInputError(f"{path} is larger than the limit of {MAX_LOG_BYTES // 2**30} GiB")
    if not size:
        return {}
    head = file.read(min(size, _SAMPLE_BYTES)).splitlines(keepends=True)
    header = log_layout.find_header(path, [_text(line) for line in head], key)
    used = {index: name for index, name in enumerate(header.names) if name in wanted}
    for name in used.values():
        if header.names.count(name) > 1:
            raise BadInputError(f"{path} has two columns named {name}")

    start = sum(map(len, head[: header.line]))
    end = _end_of_whole_rows(file, header, start, size)
    file.seek(end - 1)
    if end > start and file.read(1) not in b"\r\n" and header.names[-1] in wanted:
        logger.warning(
            f"{path} ends without a line end, so its last {header.names[-1]} may be cut short"
        )

    line_ends = itertools.accumulate(map(len, head))
    whole_lines = sum(each <= min(end, _SAMPLE_BYTES - 1) for each in line_ends)
    rows = list(map(_text, head[header.line : whole_lines]))
    odd_rows = [] if log_layout.are_plain(header, rows) else rows
    sample = list(log_layout.cells_below(path, header, odd_rows, wanted))
    style = log_layout.number_style(path, header.separator, sample)
    spelt_names = header.cells(_text(head[header.line - 1]))
    file.seek(start)
    try:
        table = pandas.read_csv(
            _PlainSigns(io.BufferedReader(_Span(file, end - start)), "utf-8", "replace", ""),
            sep=header.separator,
            header=None,
            names=range(len(header.names)),
            usecols=list(used),
            index_col=False,
            dtype=np.float64,
            decimal=style.decimal,
            # The parser drops this mark wherever it stands, so only a file that uses it gets it.
            thousands=style.thousands if any(style.thousands in c.text for c in sample) else None,
            na_values=[*log_layout.NO_VALUE, *spelt_names],
            skipinitialspace=True,
        )
    except ValueError as error:
        raise _first_fault(path, header, style, wanted, error) from None
    return {name: table[index].to_numpy() for index, name in used.items()}


def _end_of_whole_rows(file: BinaryIO, header: Header, start: int, size: int) -> int:
    file.seek(max(start, size - _SAMPLE_BYTES))
    lines = file.read(size - file.tell()).splitlines(keepends=True)
    while lines and not lines[-1].strip(b" \t\r\n\0"):
        size -= len(lines.pop())
    return size - len(lines[-1]) if lines and _is_half_written(header, lines) else size


def _is_half_written(header: Header, lines: list[bytes]) -> bool:
    last = header.cells(_text(lines[-1]))
    before = header.cells(_text(lines[-2])) if len(lines) > 1 else header.names
    if lines[-1].endswith((b"\n", b"\r")):  # which an editor may have added
        return len(last) < min(len(header.names), len(before))
    if len(last) < len(header.names):
        return True
    # The last cell has lost its end if it is now empty or no number, or if time runs backwards.
    try:
        earlier = float(before[len(header.names) - 1].replace(",", "."))
    except (ValueError, IndexError):
        return False
    try:
        return float(last[-1].replace(",", ".")) < earlier and header.names[-1] in _RISING
    except ValueError:
        return True


def _first_fault(
    path: Path, header: Header, style: NumberStyle, wanted: Collection[str], error: ValueError
) -> BadInputError:
    """The fast parser does not say where it failed, so the file is read again, slowly."""
    with path.open(encoding="utf-8", errors="replace") as file:
        lines = (line.rstrip("\n") for line in itertools.islice(file, header.line, None))
        for cell in log_layout.cells_below(path, header, lines, wanted):
            if not style.fits(cell.column, cell.text):
                return log_layout.not_a_number(path, cell)
    return BadInputError(f"{path} cannot be read as CSV: {' '.join(str(error).split()):.200}")


def _text(line: bytes) -> str:
    return line.decode("utf-8-sig", errors="replace").rstrip("\r\n")


class _PlainSigns(io.TextIOWrapper):
    def read(self, size: int | None = -1) -> str:
        return plain_signs(super().read(size) + self.readline())  # so that no number is split


class _Span(io.RawIOBase):
    """The next so many bytes of a file."""

    def __init__(self, file: BinaryIO, size_bytes: int) -> None:
        self._file, self._left_bytes = file, size_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), self._left_bytes))
        buffer[: len(content)] = content
        self._left_bytes -= len(content)
        return len(content)
