"""CSV logs as spreadsheets and editors save them: the header, the separator and the numbers."""

import csv
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from glueq.common.errors import BadInputError
from glueq.storage.files import plain_signs

NO_VALUE = ("", "None", "nan", "NaN", "NAN", "-nan", "NA", "N/A", "#N/A", "n/a", "null", "NULL")

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 100
_COUNTS = ("epoch", "num_episodes", "step", "frames", "length")
_PLAIN_CELLS = dict.fromkeys(_COUNTS, r"\d+") | {"protocol": r"[\w-]*"}
_OTHER_NAMES = {"total_time": "seconds"}  # the optimality tightening fork's

_TEXT_COLUMNS = ("protocol", "phase", "name")


class NumberStyle(NamedTuple):
    """The marks that a file uses for decimals and for thousands."""

    decimal: str
    thousands: str

    def fits(self, column: str, cell: str) -> bool:
        """Whether the cell is written so. A count has no fraction, which tells 250,000 apart."""
        pattern = _number_pattern(self, column in _COUNTS)
        return cell in NO_VALUE or pattern.fullmatch(cell) is not None


@functools.cache
def _number_pattern(style: NumberStyle, is_count: bool) -> re.Pattern[str]:
    decimal, thousands = map(re.escape, style)
    fraction = f"({decimal}0{{1,2}})?" if is_count else rf"({decimal}\d*)?"
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
    powers = rf"\d*({decimal}\d*)?e[+-]?\d+"
    return re.compile(rf"[+-]?({whole}{fraction}|{decimal}\d+|{powers}|inf)", re.I | re.ASCII)


POINT, COMMA = NumberStyle(".", ","), NumberStyle(",", ".")


class Header(NamedTuple):
    """A log's header: its line, the separator, and the columns' names in snake case."""

    line: int  # from 1
    separator: str
    names: list[str]

    def cells(self, line: str) -> list[str]:
        return _split(line, self.separator)


class Cell(NamedTuple):
    """One cell's text, and where it stands."""

    line: int
    column: str
    text: str


def find_header(path: Path, lines: list[str], key: str) -> Header:
    """The first line that names the column `key`. Any above it are titles."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        for separator in _SEPARATORS:
            names = [_column_name(cell) for cell in _split(line, separator)]
            if key in names and len(names) > 1:
                return Header(number, separator, names)
    if any("\0" in line for line in lines[:1]):
        raise BadInputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    raise BadInputError(
        f"{path} has no header with a column {key} in its first {_MAX_TITLE_LINES} lines; "
        "its cells must be parted by commas, semicolons, tabs or bars"
    )


def are_plain(header: Header, lines: Iterable[str]) -> bool:
    """Whether the lines are as glueq writes them, which spares looking at each cell."""
    cells = (_PLAIN_CELLS.get(name, r"(-?\d+(\.\d+)?(e[+-]\d+)?)?") for name in header.names)
    row = re.compile(",".join(cells), re.ASCII)
    return header.separator == "," and all(map(row.fullmatch, lines))


def cells_below(
    path: Path, header: Header, lines: Iterable[str], wanted: Collection[str]
) -> Iterable[Cell]:
    """The cells of the wanted columns, in the lines that follow the header."""
    for number, line in enumerate(lines, header.line + 1):
        cells = header.cells(line)
        if any(cells[len(header.names) :]):
            raise BadInputError(
                f"line {number} of {path} has {len(cells)} cells, but the header has "
                f"{len(header.names)}; numbers with commas need quotes, or another separator"
            )
        for name, text in zip(header.names, cells, strict=False):
            if name in wanted and _column_name(text) != name:  # joined logs repeat their header
                yield Cell(number, name, plain_signs(text))


def number_style(path: Path, separator: str, cells: list[Cell]) -> NumberStyle:
    """The one way of writing numbers that fits all the cells."""
    misfits = {
        style: [cell for cell in cells if not style.fits(cell.column, cell.text)]
        for style in (POINT, COMMA)
    }
    if misfits[POINT] and misfits[COMMA]:
        raise not_a_number(path, min(misfits.values(), key=len)[0])
    if misfits[POINT] or misfits[COMMA]:
        return COMMA if misfits[POINT] else POINT
    with_comma = next((cell for cell in cells if "," in cell.text), None)
    if with_comma is None:
        return POINT
    if separator == ";":  # which spreadsheets choose because the comma is taken
        return COMMA
    raise BadInputError(
        f"line {with_comma.line} of {path}: the comma in {with_comma.text} may mark decimals or "
        "thousands; save the file with decimal points, and no marks for thousands"
    )


def not_a_number(path: Path, cell: Cell) -> BadInputError:
    """The error for a cell that should hold a number."""
    kind = "a whole number" if cell.column in _COUNTS else "a number written as the others are"
    return BadInputError(
        f"line {cell.line} of {path}: {cell.column} is {cell.text!r:.40}, which is not {kind}"
    )


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def _column_name(cell: str) -> str:
    """`Mean Q`, `meanQ` and `# mean-q` are all `mean_q`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower())
    name = "_".join(words)
    return _OTHER_NAMES.get(name, name)


Row = dict[str, int | float | str]


def looks_unedited(content: bytes) -> bool:
    """Whether it has a plain header, and then plain rows in the order of training."""
    header, *rows = content.removesuffix(b"\n").split(b"\n")
    names = header.decode("ascii", "replace").split(",")
    if not content.endswith(b"\n") or b"\r" in content or not _order_column(names):
        return False
    place = names.index(_order_column(names))
    try:
        order = [int(row.split(b",", place + 1)[place]) for row in rows]
    except (ValueError, IndexError):
        return False
    return b'"' not in content and order == sorted(order)


def read_rows(path: Path, content: bytes, columns: Sequence[str]) -> list[Row]:
    """An edited log's rows in the order of training, with those of `columns` that it has."""
    try:
        lines = re.split(r"\r\n?|\n", content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    header = find_header(path, lines, columns[0])
    names = [name for name in columns if name in header.names]
    by_line: dict[int, dict[str, Cell]] = {}
    for cell in cells_below(path, header, lines[header.line :], names):
        by_line.setdefault(cell.line, {})[cell.column] = cell
    # No log leaves its last column empty, so such a line is blank or half written.
    last = columns[-1] if columns[-1] in names else _order_column(names) or names[-1]
    whole = [cells for cells in by_line.values() if len(cells) == len(names) and cells[last].text]
    numbers = [cell for row in whole for cell in row.values() if cell.column not in _TEXT_COLUMNS]
    style = number_style(path, header.separator, numbers)
    rows = [{name: _value(cells[name], style) for name in names} for cells in whole]
    order = _order_column(names)
    for cells in whole:
        if order and cells[order].text in NO_VALUE:
            raise not_a_number(path, cells[order])
    return sorted(rows, key=lambda row: row[order]) if order else rows


def _value(cell: Cell, style: NumberStyle) -> int | float | str:
    if cell.column in _TEXT_COLUMNS:
        return cell.text
    if cell.text in NO_VALUE:
        return "nan" if cell.text.lower().endswith("nan") else ""
    number = float(cell.text.replace(style.thousands, "").replace(style.decimal, "."))
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _order_column(names: Sequence[str]) -> str:
    return next((name for name in ("epoch", "step") if name in names), "")
