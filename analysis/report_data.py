"""The report as plain data, for `--json` and `glueq.report`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from glueq.analysis.comparison import Comparison, Pair, Standings
from glueq.analysis.statistics import Estimate

_HEADLINES = ("iqm", "median", "mean", "optimality_gap")


def report_data(comparisons: Sequence[Comparison], warnings: Sequence[str]) -> dict[str, Any]:
    data: dict[str, Any] = {"aggregates": {}, "scores": {}, "raw_scores": {}}
    for comparison in comparisons:
        for arm, games in comparison.seeds.items():
            if comparison.own:
                data["aggregates"][arm.label] = _named(comparison.own.aggregates[arm])
            for game in games:
                raw = comparison.raw_scores(arm, game)
                data["raw_scores"].setdefault(arm.label, {})[game] = raw.tolist()
                if (normalised := comparison.normalised(game, raw)) is not None:
                    data["scores"].setdefault(arm.label, {})[game] = normalised.tolist()
    return data | {"comparisons": list(map(_comparison, comparisons)), "warnings": list(warnings)}


def _comparison(comparison: Comparison) -> dict[str, Any]:
    data: dict[str, Any] = {
        "protocol": comparison.protocol or None,
        "frames": comparison.frames,
        "arms": [arm.label for arm in comparison.seeds],
        "games": comparison.shared_games,
        "probability_of_improvement": _pairs(comparison.improvements),
        "differences": {game: _pairs(comparison.differences(game)) for game in comparison.games},
    }
    if own := comparison.own:
        profiles = {arm.label: _listed(own.profile(arm, of_game_means=False)) for arm in own.arms}
        data["aggregated_games"] = own.games
        data["profiles"] = {"thresholds": own.thresholds.tolist(), "fractions": profiles}
        data["against_frames"] = _curves(own, "frames")
        data["against_time"] = _curves(own, "seconds")
    for standings in (each for each in comparison.standings if each.baselines):
        found = standings.aggregates
        data["beside_published"] = {
            "games": standings.games,
            "arms": {arm.label: _named(found[arm], found[arm]) for arm in standings.arms},
            "baselines": {b.name: _named(found[b], found[b]) for b in standings.baselines},
        }
    return data


def _curves(standings: Standings, against: str) -> dict[str, Any]:
    curves = {arm.label: standings.curve(arm, against, _HEADLINES) for arm in standings.arms}
    return {
        label: {against: curve.x.tolist(), **_named(curve.estimates)}
        for label, curve in curves.items()
        if len(curve.x)
    }


def _pairs(pairs: Sequence[Pair]) -> dict[str, dict[str, list[Any]]]:
    found: dict[str, dict[str, list[Any]]] = {}
    for pair in pairs:
        found.setdefault(pair.arm.label, {})[pair.over.label] = _listed(pair.estimate)
    return found


def _named(
    estimates: Mapping[str, Estimate], names: Iterable[str] = _HEADLINES
) -> dict[str, list[Any]]:
    return {name: _listed(estimates[name]) for name in names}


def _listed(estimate: Estimate) -> list[Any]:
    return [np.asarray(part).tolist() for part in estimate]
