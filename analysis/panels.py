"""One panel of learning curves: a line for each arm, and the published scores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from glueq.analysis import style
from glueq.analysis.arms import Arm
from glueq.analysis.baselines import Baseline
from glueq.analysis.runs import SCORE
from glueq.analysis.series import Axis, Curve, Series, band_of

MAX_LABEL_CHARACTERS = 160  # that a figure shows
OTHERS: dict[str, Any] = {"color": style.PALE_GREY, "linestyle": "-", "zorder": 1.5}
THIN: dict[str, Any] = {"linewidth": 0.8}
REFERENCE_LINES: dict[str, dict[str, Any]] = {
    player: {"color": style.GREY, "linewidth": 0.8, "linestyle": (0, dashes), "zorder": 1.8}
    for player, dashes in (("random", (1, 2)), ("human", (5, 3)))
}

_MAX_MARKED_POINTS = 12
_LABEL_GAP, _HIGHEST_LABEL = 0.14, 1.06  # of the panel's height; a label has two lines


class Panel(NamedTuple):
    """One quantity in one environment."""

    environment: str
    curve: Curve
    axis: Axis
    seeds: dict[Arm, list[Series]]  # of the arms that have any
    baselines: dict[Baseline, Series]

    @property
    def title(self) -> str:
        name, title = shortened(self.environment, 30), self.curve.title
        return f"{name}: {title}" if name else title[0].upper() + title[1:]

    @property
    def references(self) -> dict[str, float]:
        """The random and human scores, if it shows scores of the game that they played."""
        known = [arm.runs_on(self.environment)[0].references for arm in self.seeds]
        return known[0] if known and all(known) and self.curve.column in (SCORE, "score") else {}


def shortened(text: str, length: int) -> str:
    """Without its middle, since the names of runs and files tend to differ at their ends."""
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


def draw_panel(
    axes: Axes, panel: Panel, styles: Mapping[Any, dict[str, Any]], band: str, in_grid: bool
) -> None:
    """In a grid of games, the figure labels the axes and the reference lines once for all."""
    if in_grid:
        axes.set_title(shortened(panel.environment, 20), y=1, pad=3, size="small")
        axes.tick_params(labelsize="small", pad=1.5, length=2)
        axes.locator_params(nbins=4, steps=[1, 2, 5, 10])
    else:
        axes.set(title=panel.title, xlabel=panel.axis.label, ylabel=panel.curve.label)
    if not panel.seeds:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "not recorded", color=style.GREY, ha="center", va="center")
        return
    for arm, seeds in panel.seeds.items():
        _draw_seeds(
            axes, seeds, styles.get(arm, OTHERS), band if arm in styles else "none", in_grid
        )
    for baseline, series in panel.baselines.items():
        axes.plot(*series, **styles[baseline])
    axes.set_xlim(left=0)
    if panel.axis.column != "seconds":
        style.count_ticks(axes.xaxis, 2 if in_grid else 5)
    if references := panel.references:
        _draw_references(axes, references)
        if not in_grid:
            _label_references(axes, references)
    if np.ptp(axes.get_ylim()) >= 1000:
        style.count_ticks(axes.yaxis, 4 if in_grid else 6)


def _draw_seeds(
    axes: Axes, seeds: list[Series], line: dict[str, Any], kind: str, is_small: bool
) -> None:
    band = band_of(seeds, kind)
    is_marked = len(band.x) <= (1 if is_small else _MAX_MARKED_POINTS)
    axes.plot(band.x, band.mean, marker="o" * is_marked, lw=1.2 if is_small else 1.6, **line)
    if len(seeds) == 1:
        return
    if kind not in ("seeds", "none"):
        axes.fill_between(band.x, band.low, band.high, color=line["color"], alpha=0.18, lw=0)
        if len(band.x) == 1:
            axes.vlines(band.x, band.low, band.high, color=line["color"], alpha=0.3, lw=4)
    for x, y in seeds:
        if kind == "seeds" or not len(band.x):
            axes.plot(x, y, marker="." * (len(band.x) < 2), alpha=0.5, **THIN, **line)
        elif x[-1] > band.x[-1]:  # it goes on alone where another has ended
            beyond = np.r_[band.x[-1], x[x > band.x[-1]]]
            axes.plot(beyond, np.interp(beyond, x, y), **THIN, **line)


def _draw_references(axes: Axes, references: Mapping[str, float]) -> None:
    """A line so far away that it would flatten the curves is left out."""
    low, high = axes.get_ylim()
    low, high = min(low, references["random"]), max(high, references["random"])
    reach = 3 * (high - low)
    for player, score in references.items():
        if low - reach <= score <= high + reach:
            axes.axhline(score, **REFERENCE_LINES[player])
    axes.autoscale(axis="y")


def _label_references(axes: Axes, references: Mapping[str, float]) -> None:
    low, high = axes.get_ylim()
    ranked = sorted(references.items(), key=lambda item: item[1])
    heights = np.clip([(score - low) / (high - low) for _, score in ranked], 0, _HIGHEST_LABEL)
    gaps = _LABEL_GAP * np.arange(len(ranked))
    heights = np.minimum(np.maximum.accumulate(heights - gaps), _HIGHEST_LABEL - gaps[-1:]) + gaps
    for (player, score), height in zip(ranked, heights, strict=True):
        arrow = " ↑" if score > high else " ↓" if score < low else ""
        text = f"{player}\n{score:,g}{arrow}".replace("-", "−")
        place = {"transform": axes.transAxes, "va": "center"}
        axes.text(1.015, height, text, place, color=style.GREY, size="small")
