"""Summaries of game scores.

`atari_reference_scores.csv` has the random and human scores that DeepMind's dqn_zoo lists
(Apache-2.0; 1 to 30 no-op starts, 108,000 frames). The human scores are later than those of Mnih et
al. 2015, and differ on 32 of that paper's 49 games.
"""

import csv
import math
import statistics
from collections.abc import Sequence
from importlib import resources


def standard_error(scores: Sequence[float]) -> float | None:
    return statistics.stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else None


def reference_scores(game: str) -> dict[str, float]:
    """`random` and `human`. Empty for a game outside the standard 57."""
    table = resources.files(__package__).joinpath("atari_reference_scores.csv")
    for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines()):
        if row.pop("game") == game:
            return {player: float(score) for player, score in row.items()}
    return {}


def human_normalised(game: str, score: float) -> float | None:
    """0 is random play and 1 the human tester. None for a game outside the standard 57."""
    if not (known := reference_scores(game)):
        return None
    return (score - known["random"]) / (known["human"] - known["random"])
