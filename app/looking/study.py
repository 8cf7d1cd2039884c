"""The runs that a plot or report is about, set up for `analysis` as the flags say."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from glueq.analysis import cautions
from glueq.analysis.aggregate_plots import AggregatePlots, named_aggregates
from glueq.analysis.baselines import Baseline, choose_baselines
from glueq.analysis.comparison import Comparison, compare
from glueq.analysis.curves import CurveOptions, LearningCurves
from glueq.analysis.style import Look
from glueq.common.errors import BadInputError
from glueq.looking import notices
from glueq.looking.run_reading import read_arms
from glueq.looking.settings import ComparisonSettings, CurveSettings, FigureSettings


class Study:
    """Each part is worked out when it is first needed."""

    def __init__(self, paths: Sequence[Path], flags: Mapping[str, Any]) -> None:
        own = ComparisonSettings.take_from({**flags, "label": []})  # labels may be a mapping
        self._notice = notices.without_repeats()
        self._at_frames = own.at_frames
        self._choice = choose_baselines(own.baselines)
        self._aggregates = named_aggregates(own.statistics)
        self._curve_options = CurveOptions(**msgspec.structs.asdict(CurveSettings.take_from(flags)))
        self.look = Look(**msgspec.structs.asdict(FigureSettings.take_from(flags)))
        self.arms = read_arms(paths, self._notice, flags)
        self.runs = [run for arm in self.arms for run in arm.runs]

    @functools.cached_property
    def curves(self) -> LearningCurves:
        return LearningCurves(self.arms, self._curve_options, self._choice, self._notice)

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        found = compare(self.arms, self._choice, self._at_frames)
        if self._at_frames and not any(each.frames and each.scores for each in found):
            last = max(run.last_frames for run in self.runs)
            raise BadInputError(
                f"no run has a score at {self._at_frames:,} frames; the last evaluation was at "
                f"{last:,.0f}"
            )
        return found

    @functools.cached_property
    def plots(self) -> AggregatePlots:
        return AggregatePlots(self.arms, self.comparisons, self._aggregates, self.look)

    def warn(self, shown: Sequence[Baseline], of_comparisons: bool = True) -> list[str]:
        """Prints and returns the cautions that go with a result which shows those baselines."""
        found = list(cautions.about_runs(self.arms))
        if of_comparisons:
            found += cautions.about_comparisons(self.arms, self.comparisons)
        found += cautions.about_baselines(self.arms, self._choice, shown)
        found = list(dict.fromkeys(found))
        for text in found:
            self._notice(text)
        return found
