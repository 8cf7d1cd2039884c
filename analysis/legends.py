"""Which line stands for which arm, in every figure alike, and the legend that says so."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from glueq.analysis import style
from glueq.analysis.arms import Arm, grouped
from glueq.analysis.baselines import Baseline
from glueq.analysis.runs import SCORE, RunData

Entry: TypeAlias = tuple[str, dict[str, Any]]
"""A label, and its line as keywords for `plot`."""

_CHARACTER_EMS, _LINE_EMS = 0.6, 1.6
_HANDLE_CHARACTERS = 8


def arm_styles(arms: Sequence[Arm]) -> dict[Any, dict[str, Any]]:
    """If there are more arms than styles, those with the best final scores get them."""
    if len(arms) > style.STYLE_COUNT:
        ranks: dict[RunData, float] = {}
        tested = [run for arm in arms for run in arm.runs if run.last(SCORE) is not None]
        for rivals in grouped(tested, lambda run: run.environment).values():
            rivals.sort(key=lambda run: run.last(SCORE) or 0)
            ranks |= {run: place / len(rivals) for place, run in enumerate(rivals, 1)}
        arms = sorted(arms, key=lambda arm: -np.mean([ranks.get(run, 0.0) for run in arm.runs]))
        arms = arms[: len(style.COLOURS)]
    return {arm: style.line_style(index) for index, arm in enumerate(arms)}


def baseline_entry(baseline: Baseline, line: dict[str, Any]) -> Entry:
    return f"{baseline.name} (published)", line


def add_legend(figure: Figure, entries: Sequence[Entry], note: str, look: style.Look) -> None:
    """Under the panels, headed by the note. The figure grows by it, unless its height is given."""
    em_inches = look.font_size / 72
    room = max(int((figure.get_figwidth() - 0.3) / (_CHARACTER_EMS * em_inches)), 20)
    labels = [textwrap.wrap(label, room - _HANDLE_CHARACTERS) for label, _ in entries]
    widest = max((len(line) for label in labels for line in label), default=0) + _HANDLE_CHARACTERS
    rows = math.ceil(len(labels) / max(room // widest, 1))
    columns = math.ceil(len(labels) / rows) if rows else 1
    heading = textwrap.wrap(note, int(1.25 * room))
    legend = figure.legend(
        [Line2D([], [], **line) for _, line in entries],
        [" "] * len(entries),
        loc="outside lower center",
        ncols=columns,
        title="\n".join(heading),
        title_fontsize="small",
        borderaxespad=0.1,
    )
    legend.get_title().set(color=style.GREY, multialignment="center")
    # Set afterwards, because matplotlib leaves out a label that begins with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text("\n".join(label))
    if look.height is None:
        lines = math.ceil(sum(map(len, labels)) / columns) + len(heading)
        figure.set_figheight(figure.get_figheight() + lines * _LINE_EMS * em_inches)
