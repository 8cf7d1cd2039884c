"""Those who follow a run: the progress display, callbacks, a window and videos."""

import dataclasses
import math
import time

from glueq.experiment.hooks import Hooks
from glueq.experiment.observer import Observer, Status
from glueq.experiment.plan import Plan
from glueq.experiment.records import Position
from glueq.experiment.testing import Trial
from glueq.experiment.viewing import BestGames, Screen
from glueq.glue.machine import Round

_PROGRESS_SECONDS = 0.2


@dataclasses.dataclass
class Audience:
    """None of them changes what is learnt."""

    observer: Observer
    hooks: Hooks
    screen: Screen | None = None
    best_games: BestGames | None = None
    progress_due_at: float = -math.inf

    def see_training(self, played: Round, position: Position) -> None:
        if self.hooks.follow_rounds:
            self.hooks.tell_round(played, position)
        if self.screen is not None and played.copies[0] == 0:
            self.screen.update(0)
        if self.best_games is not None:
            self.best_games.look_once(played.copies[0])

    def see_test(self, played: Round) -> None:
        if self.screen is not None:
            self.screen.update(played.copies[0])
        if self.best_games is not None:
            self.best_games.add(played)

    def see_progress(
        self, plan: Plan, position: Position, trial: Trial | None, score: float | None
    ) -> None:
        self.progress_due_at = time.monotonic() + _PROGRESS_SECONDS
        last_step, is_estimate = plan.last_step(position)
        self.observer.progress(
            Status(
                position.epoch,
                trial is not None,
                position.step,
                last_step,
                position.frames,
                score,
                is_estimate,
                test_steps=trial.steps if trial else 0,
                test_games=len(trial.games) if trial else 0,
            )
        )
