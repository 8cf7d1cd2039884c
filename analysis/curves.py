"""Learning curves: a row of panels for each environment, or a grid of games."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from matplotlib.figure import Figure

from glueq.analysis import style
from glueq.analysis.arms import Arm, environments_of, span
from glueq.analysis.baselines import Baseline, BaselineChoice
from glueq.analysis.legends import Entry, add_legend, arm_styles, baseline_entry
from glueq.analysis.panels import (
    MAX_LABEL_CHARACTERS,
    OTHERS,
    REFERENCE_LINES,
    THIN,
    Panel,
    draw_panel,
    shortened,
)
from glueq.analysis.runs import SCORE, RunData
from glueq.analysis.series import (
    BANDS,
    MAX_ROWS_OF_CURVES,
    Axis,
    Curve,
    Series,
    choose_axis,
    named_curves,
    series_of,
    smoothed,
    usual_curves,
)
from glueq.common.errors import BadInputError

MAX_PANELS = 400

_PANEL_INCHES, _GRID_PANEL_INCHES = (4.4, 3.1), (1.7, 1.3)
_SAME_LENGTH = 0.98


@dataclasses.dataclass(frozen=True)
class CurveOptions:
    """As the flags of the same names."""

    curves: str = ""
    against: str = "steps"
    smooth: int = 1
    band: str = "range"
    columns: int | None = None


class LearningCurves:
    """The panels that some arms make, which are drawn as one figure or each on its own."""

    def __init__(
        self,
        arms: Sequence[Arm],
        options: CurveOptions,
        choice: BaselineChoice,
        notice: Callable[[str], None],
    ) -> None:
        self._arms, self._options, self._choice = arms, options, choice
        runs = [run for arm in arms for run in arm.runs]
        self.curves = named_curves(options.curves, runs) or usual_curves(runs)
        environments = environments_of(arms)
        if (count := len(environments) * len(self.curves)) > MAX_PANELS:
            raise BadInputError(f"that makes {count} panels, and the limit is {MAX_PANELS}")
        self.is_grid = len(self.curves) == 1 and len(environments) > MAX_ROWS_OF_CURVES
        self.panels = []
        for environment in environments:
            here = [run for run in runs if run.environment == environment]
            for curve in self.curves:
                axis = choose_axis(runs if self.is_grid else here, curve, options.against, notice)
                self.panels.append(self._panel(here, curve, axis))
        self.baselines = list(dict.fromkeys(b for each in self.panels for b in each.baselines))
        self._styles = arm_styles(arms)
        self._styles |= {each: style.baseline_style(i) for i, each in enumerate(self.baselines)}

    def figure(self, look: style.Look) -> Figure:
        columns = min(self._options.columns or self._usual_columns(), len(self.panels))
        rows = math.ceil(len(self.panels) / columns)
        width, height = _GRID_PANEL_INCHES if self.is_grid else _PANEL_INCHES
        width = max(width * columns, 6.0 if columns == 1 else 0)
        if look.width and not look.height:  # narrower panels are lower too, down to a point
            height *= min(max(look.width / width / (look.font_size / 9), 0.75), 1)
        layout = None if self.is_grid else "compressed"
        with style.drawing(width, height * rows, look, layout) as figure:
            for index, panel in enumerate(self.panels):
                axes = figure.add_subplot(rows, columns, index + 1)
                draw_panel(axes, panel, self._styles, self._options.band, self.is_grid)
            add_legend(figure, self.legend(), self.note(), look)
            if self.is_grid:
                self._lay_out_grid(figure, rows, columns, look.font_size / 72)
        return figure

    def _lay_out_grid(self, figure: Figure, rows: int, columns: int, em_inches: float) -> None:
        """By hand, since matplotlib's layout takes seconds for so many panels."""
        em_across, em_up = em_inches / figure.get_size_inches()
        legend_top = figure.legends[0].get_window_extent().y1 / figure.bbox.height
        left, right = 4.8 * em_across, 1 - 1.3 * em_across
        bottom, top = legend_top + 3.2 * em_up, 1 - 1.6 * em_up
        gap_across, gap_up = 3.6 * em_across, 3 * em_up
        width = (right - left + gap_across) / columns - gap_across
        height = (top - bottom + gap_up) / rows - gap_up
        if width < 2 * em_across or height < 1.5 * em_up:
            raise BadInputError(
                f"{rows} rows of {columns} panels do not fit in that size; lower --font-size, or "
                "change --columns, --width or --height"
            )
        figure.subplots_adjust(left, bottom, right, top, gap_across / width, gap_up / height)
        figure.supxlabel(self.panels[0].axis.label, y=legend_top + 0.4 * em_up)
        figure.supylabel(self.curves[0].label, x=0.3 * em_across, y=(bottom + top) / 2)

    def panel_figure(self, panel: Panel, look: style.Look) -> Figure:
        with style.drawing(*_PANEL_INCHES, look) as figure:
            draw_panel(figure.subplots(), panel, self._styles, self._options.band, False)
        return figure

    def legend(self) -> list[Entry]:
        arms = [each for each in self._styles if isinstance(each, Arm)]
        entries = [(shortened(arm.label, MAX_LABEL_CHARACTERS), self._styles[arm]) for arm in arms]
        if others := len(self._arms) - len(arms):
            entries.append((f"{others} arms with lower final scores", OTHERS))
        entries += [baseline_entry(each, self._styles[each]) for each in self.baselines]
        if self.is_grid and any(panel.references for panel in self.panels):
            entries += REFERENCE_LINES.items()
        if self._options.band != "seeds" and any(map(_differ_in_length, self._bands())):
            entries.append(("a seed that outlasts another", {**THIN, "color": style.GREY}))
        return entries

    def note(self) -> str:
        """What a line and its band are."""
        counts = [len(seeds) for seeds in self._bands()] or [1]
        parts = [f"{BANDS[self._options.band]} of {span(counts)} seeds"] * (max(counts) > 1)
        parts += [f"moving average of {self._options.smooth} points"] * (self._options.smooth > 1)
        return "; ".join(parts).capitalize()

    def _bands(self) -> list[list[Series]]:
        return [seeds for panel in self.panels for seeds in panel.seeds.values()]

    def _panel(self, runs: Sequence[RunData], curve: Curve, axis: Axis) -> Panel:
        environment, seeds = runs[0].environment, {}
        for arm in self._arms:
            every = (series_of(run, curve, axis) for run in arm.runs_on(environment))
            if drawn := [smoothed(each, self._options.smooth) for each in every if len(each.x)]:
                seeds[arm] = drawn
        has_published = curve.column == SCORE and axis.column in ("step", "frames")
        return Panel(
            environment, curve, axis, seeds, self._published(runs, axis) if has_published else {}
        )

    def _published(self, runs: Sequence[RunData], axis: Axis) -> dict[Baseline, Series]:
        """Those whose protocol every run in the panel followed, as far as the runs go."""
        found = {}
        for baseline in self._choice.matching(runs):
            if count := baseline.points_until(max(run.last_frames for run in runs)):
                frames_per_x = runs[0].settings["frame_skip"] if axis.column == "step" else 1
                means = baseline.means[runs[0].environment]
                found[baseline] = Series(baseline.frames[:count] / frames_per_x, means[:count])
        return found

    def _usual_columns(self) -> int:
        count = len(self.panels)
        if self.is_grid:  # a little wider than tall, with the fewest gaps
            least = math.ceil(count**0.5)
            return min(range(least, least + 2), key=lambda columns: -count % columns)
        if len(self.curves) > 1:
            return len(self.curves) if len(self.curves) <= 4 else 3
        return 2 if count == 4 else 3


def _differ_in_length(seeds: Sequence[Series]) -> bool:
    ends = [each.x[-1] for each in seeds]
    return min(ends) < _SAME_LENGTH * max(ends)
