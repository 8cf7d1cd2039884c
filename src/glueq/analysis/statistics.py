"""The statistics of Agarwal et al. 2021, as rliable defines them, and their 95% intervals.

Scores come as an array for each game, whose last axis is the seeds, so games may differ in their
number of seeds. Any leading axes, such as the points of a curve, are kept in the result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy  # which loads its slow `stats` only on first use

Games: TypeAlias = Sequence[np.ndarray]

RESAMPLES = 50_000
POINTWISE_RESAMPLES = 2_000  # for bands, and for the probability of improvement

_BATCH_SCORES = 2**20  # resampled at a time


class Estimate(NamedTuple):
    """A number, or an array of them. `low` and `high` are None where there is no interval."""

    value: Any
    low: Any = None
    high: Any = None


def interval_note(description: str, estimates: Sequence[Estimate]) -> str:
    """The description of the intervals if there are any, and why any is missing."""
    has_interval = {each.low is not None for each in estimates}
    parts = [description] * (True in has_interval)
    return " ".join(parts + ["One seed gives no interval."] * (False in has_interval))


def _pooled(games: Games) -> np.ndarray:
    return np.concatenate(games, axis=-1)


def _game_means(games: Games) -> np.ndarray:
    return np.stack([np.einsum("...i->...", seeds) / seeds.shape[-1] for seeds in games], axis=-1)


def _interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """SciPy's `trim_mean` at 0.25, whose partition takes several times as long as this sort."""
    count = scores.shape[-1]
    return np.sort(scores, axis=-1)[..., count // 4 : count - count // 4].mean(axis=-1)


def _median(scores: np.ndarray) -> np.ndarray:
    """Faster than NumPy's, for the same reason."""
    count = scores.shape[-1]
    return np.sort(scores, axis=-1)[..., (count - 1) // 2 : count // 2 + 1].mean(axis=-1)


class Aggregate(NamedTuple):
    """A statistic of human-normalised scores. `of` reduces the last axis."""

    title: str
    needs_runs: bool  # whether it is of all runs' scores, pooled, and not of the games' means
    of: Callable[[np.ndarray], np.ndarray]


AGGREGATES = {
    "iqm": Aggregate("IQM", True, _interquartile_mean),
    "median": Aggregate("Median", False, _median),
    "mean": Aggregate("Mean", False, lambda means: means.mean(axis=-1)),
    "optimality_gap": Aggregate(
        "Optimality gap", True, lambda scores: 1 - np.minimum(scores, 1).mean(axis=-1)
    ),
    "iqm_of_game_means": Aggregate("IQM of game means", False, _interquartile_mean),
}


def aggregates(
    games: Games, names: Sequence[str], resamples: int = RESAMPLES
) -> dict[str, Estimate]:
    """Estimates of the named `AGGREGATES`, all from the same resamples."""

    def statistic(drawn: Games) -> np.ndarray:
        gathered = functools.cache(lambda runs: _pooled(drawn) if runs else _game_means(drawn))
        return np.stack([AGGREGATES[n].of(gathered(AGGREGATES[n].needs_runs)) for n in names])

    together = _stratified_bootstrap(statistic, games, resamples)
    return {
        name: Estimate(*(part[index] for part in together if part is not None))
        for index, name in enumerate(names)
    }


def performance_profile(
    games: Games, thresholds: np.ndarray, of_game_means: bool = False
) -> Estimate:
    """The fraction of runs, or of the games' means, strictly above each threshold."""

    def statistic(drawn: Games) -> np.ndarray:
        scores = _game_means(drawn) if of_game_means else _pooled(drawn)
        return np.stack([(scores > threshold).mean(axis=-1) for threshold in thresholds])

    return _stratified_bootstrap(statistic, games, POINTWISE_RESAMPLES)


def probability_of_improvement(games: Games, baseline: Games) -> Estimate:
    """The probability that a run beats one of the baseline's on a random game. Ties count half."""

    def wins(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        margins = ours[..., :, np.newaxis] - theirs[..., np.newaxis, :]
        return (np.sign(margins).mean(axis=(-2, -1)) + 1) / 2

    def statistic(drawn: Games) -> np.ndarray:
        return np.mean(list(map(wins, drawn[: len(games)], drawn[len(games) :])), axis=0)

    return _stratified_bootstrap(statistic, [*games, *baseline], POINTWISE_RESAMPLES)


def difference_of_means(seeds: np.ndarray, baseline: np.ndarray) -> Estimate:
    """The difference of two arms' mean scores in one environment, with Welch's interval.

    A bootstrap over so few scores would be too narrow.
    """
    value = seeds.mean() - baseline.mean()
    if min(len(seeds), len(baseline)) < 2:
        return Estimate(value)
    variances = np.array([side.var(ddof=1) / len(side) for side in (seeds, baseline)])
    if not variances.any():  # which SciPy's test answers with NaN
        return Estimate(value, value, value)
    degrees = variances.sum() ** 2 / (variances**2 / [len(seeds) - 1, len(baseline) - 1]).sum()
    return Estimate(value, *scipy.stats.t.interval(0.95, degrees, value, variances.sum() ** 0.5))


def _stratified_bootstrap(
    statistic: Callable[[Games], np.ndarray], games: Games, resamples: int
) -> Estimate:
    """Seeds are redrawn within each game, and the games stay. A lone seed has no spread to draw."""
    value = statistic(games)
    if any(seeds.shape[-1] < 2 for seeds in games):
        return Estimate(value)
    result = scipy.stats.bootstrap(
        games,  # SciPy resamples each sample on its own, which makes each game a stratum
        lambda *drawn, axis: statistic(drawn),
        n_resamples=resamples,
        batch=max(_BATCH_SCORES // sum(seeds.size for seeds in games), 1),
        vectorized=True,
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)
