"""Comparing settings fairly: on final scores at equal frames, and under the same rules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glueq.analysis import intervals
from glueq.analysis.grouping import Setting, as_text, differing_names, environments_of, grouped
from glueq.analysis.intervals import Aggregates, Estimate, Mean
from glueq.analysis.runs import SCORE, RunData

# Idle starts make the frames of one epoch differ a little between runs.
_FRAME_TOLERANCE = 0.02


class Comparison(NamedTuple):
    environment: str
    frames: float
    baseline: list[float]  # each seed's score at those frames
    rival: list[float]
    difference: Estimate
    across_seeds: bool  # otherwise the interval takes in only the luck of a side's test games


class Contest(NamedTuple):
    baseline: Setting
    rival: Setting
    comparisons: list[Comparison]
    across_games: Aggregates | None  # of the human-normalised difference


def contests(settings: Sequence[Setting]) -> list[Contest]:
    """In each environment, every setting against the first one named there."""
    found: list[tuple[Setting, Setting, Comparison]] = []
    for environment in environments_of(settings):
        timed = {setting: _timed(setting.runs_on(environment)) for setting in settings}
        entrants = [setting for setting, runs in timed.items() if runs]
        for rival in entrants[1:]:
            if comparison := _compare(environment, timed[entrants[0]], timed[rival]):
                found.append((entrants[0], rival, comparison))
    results = []
    for (baseline, rival), rows in grouped(found, lambda row: row[:2]).items():
        comparisons = [row[2] for row in rows]
        across_games = _across_games(baseline, rival, comparisons)
        results.append(Contest(baseline, rival, comparisons, across_games))
    return results


def _timed(runs: list[RunData]) -> list[RunData]:
    return [run for run in runs if run.last("frames") is not None]


def _compare(environment: str, baseline: list[RunData], rival: list[RunData]) -> Comparison | None:
    """None if one run's first test came after another's last."""
    tests = {run: run.tests("frames", SCORE) for run in (*baseline, *rival)}
    frames = min(float(each[0][-1]) for each in tests.values())
    if any(each[0][0] > frames * (1 + _FRAME_TOLERANCE) for each in tests.values()):
        return None
    scores, means = [], []
    for side in (baseline, rival):
        scores.append([_score_at(frames, *tests[run]) for run in side])
        is_alone = len(side) == 1
        means.append(_one_test(side[0], frames, scores[-1][0]) if is_alone else Mean.of(scores[-1]))
    across_seeds = min(len(baseline), len(rival)) > 1
    difference = intervals.difference(*means)
    return Comparison(environment, frames, scores[0], scores[1], difference, across_seeds)


def _score_at(frames: float, tested_at: np.ndarray, scores: np.ndarray) -> float:
    """The score of the test that was held there, or else between those of the two around."""
    nearest = np.abs(tested_at - frames).argmin()
    if abs(tested_at[nearest] - frames) <= _FRAME_TOLERANCE * frames:
        return float(scores[nearest])
    return float(np.interp(frames, tested_at, scores))


def _one_test(run: RunData, frames: float, score: float) -> Mean:
    tested_at, errors, games = run.tests("frames", "standard_error", "num_episodes")
    all_tests = run.tests("frames", SCORE)[0]
    nearest = np.flatnonzero(tested_at == all_tests[np.abs(all_tests - frames).argmin()])
    if not len(nearest):
        return Mean(score, 0.0, 1)
    return Mean(score, float(errors[nearest[0]]), int(games[nearest[0]]))


def _across_games(
    baseline: Setting, rival: Setting, comparisons: list[Comparison]
) -> Aggregates | None:
    baselines, rivals = [], []
    for each in comparisons:
        run, other = (side.runs_on(each.environment)[0] for side in (rival, baseline))
        if run.references and other.references:
            baselines.append([run.normalised(score) for score in each.baseline])
            rivals.append([run.normalised(score) for score in each.rival])
    return intervals.across_games(rivals, baselines) if len(rivals) > 1 else None


def cautions(settings: Sequence[Setting]) -> list[str]:
    """Reasons not to take the scores at face value."""
    runs = [run for setting in settings for run in setting.runs]
    found = []
    on_atari = [run for run in runs if run.protocol]
    if names := differing_names([run.rules for run in on_atari]):
        protocols = ", ".join(dict.fromkeys(run.protocol for run in on_atari))
        found.append(
            f"The runs used different protocols ({protocols}), so their scores do not compare: "
            f"{_spelt_out(on_atari, names)}."
        )
    others = [run for run in runs if run.rules and not run.protocol]
    for environment, each in grouped(others, lambda run: run.environment).items():
        if names := differing_names([run.rules for run in each]):
            found.append(
                f"The runs on {environment} used different protocols, so their scores do not "
                f"compare: {_spelt_out(each, names)}."
            )
    if truncated := [run for run in runs if run.truncated_games]:
        found.append(
            f"The frame cap truncated games in the last test of {_listed(truncated)}, so the final "
            "score is not that of whole games."
        )
    if len(runs) > 1 and (unknown := [run for run in runs if not run.settings]):
        found.append(f"No config.toml says which protocol was used by {_listed(unknown)}.")
    for setting in settings:
        for twins in grouped(setting.runs, lambda run: (run.environment, run.seed)).values():
            if len(twins) > 1:
                found.append(
                    f"{_listed(twins)} have the same settings and seed, yet each counts as a seed."
                )
    return found


def stopped_at_target(runs: Sequence[RunData]) -> list[str]:
    lucky = [
        run
        for run in runs
        if (target := run.settings.get("target_score")) is not None
        and (score := run.last(SCORE)) is not None
        and score >= target
    ]
    if not lucky:
        return []
    return [f"A target score ended {_listed(lucky)} on a good test, so the final score flatters."]


def _spelt_out(runs: Sequence[RunData], names: Sequence[str]) -> str:
    return "; ".join(
        f"{name} is " + " or ".join(dict.fromkeys(as_text(run.rules.get(name)) for run in runs))
        for name in names
    )


def _listed(runs: Sequence[RunData]) -> str:
    names = [run.name for run in runs[:3]] + [f"{len(runs) - 3} more"] * (len(runs) > 3)
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
