"""Evaluation: playing whole episodes to score an agent, and summaries of the scores.

`atari_reference_scores.csv` has the random and human scores that DeepMind's dqn_zoo lists
(Apache-2.0; 1 to 30 no-op starts, 108,000 frames). The human scores are later than those of Mnih et
al. 2015, and differ on 32 of that paper's 49 games.
"""

import csv
import dataclasses
import math
import statistics
import time
from collections.abc import Sequence
from importlib import resources
from typing import Self

from glueq.experiment.settings import ScheduleSettings
from glueq.glue.machine import Episode, Glue, VectorStep
from glueq.glue.messages import State


class EvaluationPhase:
    """Starts games until a budget is spent, and then lets every one of them finish.

    Counting the first games to finish instead would favour the short ones.
    """

    def __init__(
        self,
        glue: Glue,
        copies: Sequence[int],
        frame_cap: int,
        *,
        step_budget: float = math.inf,
        game_budget: float = math.inf,
        pause_seconds: float = 0.0,
    ) -> None:
        self._glue = glue
        self._copies = copies
        self._frame_cap = frame_cap
        self._step_budget, self._game_budget = step_budget, game_budget
        self._pause_seconds = pause_seconds
        self.steps = 0
        self._games: list[Episode | None] = []  # in the order in which they started
        self._game_of_copy: dict[int, int] = {}

    @classmethod
    def scheduled(cls, glue: Glue, copies: Sequence[int], settings: ScheduleSettings) -> Self:
        """The test that follows an epoch."""
        return cls(
            glue,
            copies,
            settings.test_frame_cap,
            step_budget=math.inf if settings.test_episodes else settings.test_length,
            game_budget=settings.test_episodes or math.inf,
            pause_seconds=settings.pause,
        )

    @property
    def games(self) -> list[Episode]:
        return [game for game in self._games if game is not None]

    def play_round(self) -> VectorStep | None:
        """None once the last game has ended."""
        copies = [c for c in self._copies if self._glue.counters[c].running or self._begin(c)]
        if not copies:
            return None
        played = self._glue.advance(copies, self._frame_cap)
        self.steps += played.steps
        for game in played.finished:
            self._games[self._game_of_copy.pop(game.copy)] = game
        if self._pause_seconds:
            time.sleep(self._pause_seconds)
        return played

    def get_state(self) -> State:
        return {
            "steps": self.steps,
            "games": [game and dataclasses.asdict(game) for game in self._games],
            "game_of_copy": list(self._game_of_copy.items()),
        }

    def set_state(self, state: State) -> None:
        self.steps = state["steps"]
        self._games = [game and Episode(**game) for game in state["games"]]
        self._game_of_copy = dict(state["game_of_copy"])

    def _begin(self, copy: int) -> bool:
        # A game that a resume could not bring back is played again, whatever the budget.
        if copy not in self._game_of_copy:
            if self.steps >= self._step_budget or len(self._games) >= self._game_budget:
                return False
            self._game_of_copy[copy] = len(self._games)
            self._games.append(None)
        return True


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
