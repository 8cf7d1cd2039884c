"""A table of text, and its forms in LaTeX, Markdown and CSV. In each, users' text stays text."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from glueq.storage.logs import CsvLog, LogInMemory

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # \\ would take them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "—": "---",
    "…": r"\dots{}",
    "ε": r"$\varepsilon$",
    "λ": r"$\lambda$",
    "Λ": r"$\Lambda$",
    **{
        letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
        for letter in "αβγδζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].lower()]
    },
}


class Table(NamedTuple):
    """A line break in a cell parts an estimate from its interval."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: Collection[str] = ()  # the columns that hold numbers
    caption: str = ""
    note: str = ""


def as_latex(tables: Iterable[Table]) -> str:
    """A floating table for each, which needs the booktabs package."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        header, *rows = (
            " & ".join(map(_latex, row)) + r" \\" for row in (table.columns, *table.rows)
        )
        alignment = "".join("r" if name in table.figures else "l" for name in table.columns)
        caption = _latex(f"{table.caption}. {table.note}".strip())
        lines += [r"\begin{table}", r"\centering\footnotesize", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def as_markdown(tables: Iterable[Table]) -> str:
    parts = []
    for table in tables:
        header, *rows = (
            f"| {' | '.join(map(_markdown, row))} |" for row in (table.columns, *table.rows)
        )
        rule = "".join("|--:" if name in table.figures else "|---" for name in table.columns) + "|"
        parts += [
            "\n".join([header, rule, *rows]),
            _markdown(f"{table.caption}. {table.note}".strip()),
        ]
    return "\n\n".join(parts) + "\n"


def as_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    log = CsvLog(LogInMemory(), columns)
    log.append(*rows)
    return log.file.read()


def _latex(text: str) -> str:
    text = re.sub(r"([-',])(?=\1)", "\\1\0", text.replace("\n", " "))  # no ligatures, such as --
    return "".join("{}" if each == "\0" else _LATEX.get(each, each) for each in text)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text.replace("\n", " "))
