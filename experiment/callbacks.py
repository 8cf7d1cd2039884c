"""Calling whatever follows a run: users' callbacks, the progress display, a window and videos."""

import dataclasses
import math
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any

from glueq.common.errors import BadInputError
from glueq.common.interfaces import Callback, Episode, Progress, ReplaySample, Step
from glueq.common.isolation import call_in_own_folder
from glueq.experiment.evaluation import EvaluationPhase
from glueq.experiment.progress import Observer, Plan, Position, Status
from glueq.experiment.visualisation import BestEpisodeVideo, Screen
from glueq.glue.machine import VectorStep
from glueq.glue.messages import Call, ReplayQuery, State, Task
from glueq.glue.roles import BatchAgent
from glueq.glue.spaces import UNDECLARED, Columns, Space, from_row, nest, row_of
from glueq.storage import user_state
from glueq.storage.network_file import NetworkFile

MAX_SAMPLE = 8192  # Atari's stacks then fill most of the largest array that a message takes


class UserCallbacks:
    """A hook's exception stops the run, and is kept in `failure` until the run has been saved."""

    def __init__(self, callbacks: Sequence[Callback], task: Task, agent: BatchAgent) -> None:
        self.network: Callable[[], NetworkFile | None] = lambda: None  # the experiment sets it
        self.progress = Progress(agent.metrics, self._sample_replay, lambda: self.network())
        self.failure: Exception | None = None
        self._task, self._agent = task, agent
        self._overridden: dict[str, list[Callable[..., None]]] = {
            name: [
                getattr(each, name)
                for each in callbacks
                if getattr(getattr(each, name), "__func__", None) is not default
            ]
            for name, default in vars(Callback).items()
            if name.startswith("on_")
        }
        self._savers: dict[str, Any] = {
            f"{number}:{type(each).__name__}": each
            for number, each in enumerate(filter(user_state.can_save, callbacks))
        }
        self.follow_rounds = any(
            self._overridden[name] for name in ("on_episode_start", "on_step", "on_episode_end")
        )

    def tell(self, hook: str, position: Position, *arguments: Any) -> None:
        self._move_to(position)
        self._call(hook, *arguments)

    def tell_round(self, played: VectorStep, position: Position) -> None:
        """Row by row, so that `progress` counts up one step and one episode at a time."""
        progress, outcomes, task, stepped = self.progress, played.outcomes, self._task, 0
        self._move_to(position)
        progress.step -= played.steps
        progress.frames -= sum(outcomes.frames)
        progress.episodes -= len(played.finished)
        ended = {episode.copy: episode for episode in played.finished}
        for row, copy in enumerate(played.copies):
            progress.frames += outcomes.frames[row]
            if played.asked.calls[row] == Call.START:
                self._call("on_episode_start", copy)
                continue
            progress.step += 1
            if self._overridden["on_step"]:
                action = _value(task.actions, played.asked.actions, stepped)
                observation = _value(task.observations, outcomes.observations, row)
                terminal = outcomes.terminal[row] == 1
                cut_off = copy in ended and not terminal
                step = Step(copy, action, outcomes.rewards[row], observation, terminal, cut_off)
                self._call("on_step", step)
            stepped += 1
            if game := ended.get(copy):
                progress.episodes += 1
                self._call("on_episode_end", Episode(copy, game.score, game.steps, game.frames))

    def get_state(self) -> State:
        return {
            name: user_state.pack(each.get_state(), "callback")
            for name, each in self._savers.items()
        }

    def set_state(self, state: State) -> None:
        for name in self._savers.keys() & state.keys():
            self._savers[name].set_state(user_state.unpack(state[name]))

    def _sample_replay(self, count: int, seed: int) -> ReplaySample | None:
        if not all(isinstance(each, numbers.Integral) for each in (count, seed)) or not (
            1 <= count <= MAX_SAMPLE and 0 <= seed < 2**63
        ):
            raise BadInputError(
                f"sample_replay takes a count from 1 to {MAX_SAMPLE:,} and a whole seed of at "
                f"least 0, not {count!r:.30} and {seed!r:.30}"
            )
        drawn, task = self._agent.sample_replay(ReplayQuery(int(count), int(seed))), self._task
        if drawn is None:
            return None
        return ReplaySample(
            nest(task.observations, drawn.observations),
            nest(task.actions, drawn.actions),
            drawn.rewards.copy(),
            nest(task.observations, drawn.next_observations),
            drawn.terminal.copy(),
        )

    def _move_to(self, position: Position) -> None:
        progress = self.progress
        progress.epoch, progress.step, progress.frames = (
            position.epoch,
            position.step,
            position.frames,
        )
        progress.episodes, progress.seconds = position.episodes, position.seconds

    def _call(self, hook: str, *arguments: Any) -> None:
        try:
            for method in self._overridden[hook] if self.failure is None else ():
                call_in_own_folder("callback", method, (self.progress, *arguments), {})
        except Exception as error:
            self.failure = error
            self.progress.stop()


def _value(space: Space, columns: Columns, index: int) -> Any:
    row = row_of(columns, index)
    if space == UNDECLARED:  # between two classic peers
        return {name: array.copy() for name, array in row.items()}
    return from_row(space, row)


_PROGRESS_SECONDS = 0.2


@dataclasses.dataclass
class Callbacks:
    """None of them changes what is learnt."""

    observer: Observer
    hooks: UserCallbacks
    screen: Screen | None = None
    best_games: BestEpisodeVideo | None = None
    progress_due_at: float = -math.inf

    def see_training(self, played: VectorStep, position: Position) -> None:
        if self.hooks.follow_rounds:
            self.hooks.tell_round(played, position)
        if self.screen is not None and played.copies[0] == 0:
            self.screen.update(0)
        if self.best_games is not None:
            self.best_games.look_once(played.copies[0])

    def see_test(self, played: VectorStep) -> None:
        if self.screen is not None:
            self.screen.update(played.copies[0])
        if self.best_games is not None:
            self.best_games.add(played)

    def see_progress(
        self, plan: Plan, position: Position, trial: EvaluationPhase | None, score: float | None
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
