"""Scoring a stored network: an ordinary run with a frozen agent and a single test."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from glueq.agent.tabular.config import TabularSettings
from glueq.common.settings import Settings, about
from glueq.experiment import evaluation
from glueq.playing import playing
from glueq.protocols import plays_the_published_game
from glueq.recording import open_screen


class EvaluationSettings(Settings, frozen=True):
    """Evaluation"""

    episodes: Annotated[int, about("whole games to play; 30 by default", ge=1, le=10**7)] = 30
    json: Annotated[bool, about("print one JSON object")] = False


@dataclasses.dataclass
class Evaluation:
    mean: float
    standard_error: float | None
    human_normalised: float | None
    environment: str
    protocol: str | None
    test_epsilon: float
    softmax_beta: float | None  # where a table played its behaviour policy
    seed: int
    episodes: int
    capped_episodes: int
    frame_cap: int
    frames: int
    training_steps: int | None
    evaluation: list[float]
    lengths: list[int]


def evaluate(
    network: Path, flags: Mapping[str, Any], episodes: int, notice: Callable[[str], None]
) -> Evaluation:
    with (
        playing(
            network, flags, notice, min(episodes, 10), flags.get("display_screen", False)
        ) as play,
        open_screen(flags, play.glue.environment, notice) as screen,
    ):
        for played in play.rounds(episodes):
            if screen is not None:
                screen.update(played.copies[0])

    started, settings = play.started, play.started.settings
    games, compares = play.games, started.protocol and plays_the_published_game(settings)
    game_scores = [game.score for game in games]
    mean = statistics.fmean(game_scores)
    return Evaluation(
        mean=mean,
        standard_error=evaluation.standard_error(game_scores),
        human_normalised=evaluation.human_normalised(started.task.name, mean) if compares else None,
        environment=started.task.name,
        protocol=started.protocol or None,
        test_epsilon=settings["test_epsilon"],
        softmax_beta=TabularSettings.take_from(settings).test_beta,
        seed=settings["seed"],
        episodes=len(games),
        capped_episodes=sum(game.capped for game in games),
        frame_cap=settings["test_frame_cap"],
        frames=sum(game.frames for game in games),
        training_steps=play.network.step,
        scores=game_scores,
        lengths=[game.steps for game in games],
    )
