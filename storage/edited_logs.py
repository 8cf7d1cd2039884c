"""The rows of a run's own log, after a spreadsheet or an editor has saved it."""

import re
from collections.abc import Sequence
from pathlib import Path

from glueq.glue.errors import BadInputError
from glueq.storage import log_layout
from glueq.storage.log_layout import NO_VALUE, Cell, NumberStyle

Row = dict[str, int | float | str]

_TEXT_COLUMNS = ("protocol", "phase", "name")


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
    """In the order of training, each with those of `columns` that the file has."""
    try:
        lines = re.split(r"\r\n?|\n", content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    header = log_layout.find_header(path, lines, columns[0])
    names = [name for name in columns if name in header.names]
    by_line: dict[int, dict[str, Cell]] = {}
    for cell in log_layout.cells_below(path, header, lines[header.line :], names):
        by_line.setdefault(cell.line, {})[cell.column] = cell
    # No log leaves its last column empty, so such a line is blank or half written.
    last = columns[-1] if columns[-1] in names else _order_column(names) or names[-1]
    whole = [cells for cells in by_line.values() if len(cells) == len(names) and cells[last].text]
    numbers = [cell for row in whole for cell in row.values() if cell.column not in _TEXT_COLUMNS]
    style = log_layout.number_style(path, header.separator, numbers)
    rows = [{name: _value(cells[name], style) for name in names} for cells in whole]
    order = _order_column(names)
    for cells in whole:
        if order and cells[order].text in NO_VALUE:
            raise log_layout.not_a_number(path, cells[order])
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
