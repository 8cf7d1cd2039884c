"""The tabular agent's figure: its training returns, beside the scores of its two policies."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from glueq.analysis.style import COLOURS, count_ticks, drawing, line_style, save


def forward_average(values: Sequence[float], window: int) -> np.ndarray:
    """The mean of each value and those that follow it, wherever a whole window is left."""
    sums = np.concatenate([[0.0], np.cumsum(values)])
    return (sums[window:] - sums[:-window]) / window


def plot_policy_returns(
    path: Path, title: str, returns: Sequence[float], window: int, scores: Mapping[str, float]
) -> None:
    window = max(min(window, len(returns) // 2), 1)
    with drawing(width_inches=6, height_inches=3.8) as figure:
        axes = figure.subplots()
        label = f"training, mean of the next {window:,}"
        axes.plot(forward_average(returns, window), label=label, **line_style(0))
        for index, (name, score) in enumerate(scores.items(), 1):
            dashes = "--" if index == 1 else ":"
            axes.axhline(
                score, label=f"{name}: {score:.3g}", color=COLOURS[index], linestyle=dashes
            )
        axes.set(title=title, xlabel="episode", ylabel="discounted return")
        count_ticks(axes.xaxis)
        axes.legend(loc="best")
    save(figure, path)
