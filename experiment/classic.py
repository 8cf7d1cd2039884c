"""deep_q_rl's division of work: its experiment runs the schedule, and its agent writes files."""

import dataclasses
import time

from glueq.common.errors import GlueqError
from glueq.experiment.metrics import EpisodeLog, EpochRecords, summarise
from glueq.experiment.progress import Observer, Position, Status
from glueq.experiment.settings import ScheduleSettings
from glueq.glue.classic.wire import Callee, Op
from glueq.glue.machine import Episode, VectorStep
from glueq.glue.roles import BatchAgent
from glueq.storage.run_folder import RunStore

_MAX_STEP_LIMIT = 2**31 - 1
_PROGRESS_SECONDS = 0.2


class ClassicExperiment:
    """It comes after RL_init, since the task spec has a say in the settings."""

    def __init__(
        self, glue: Callee, settings: ScheduleSettings, frames_per_step: int, observer: Observer
    ) -> None:
        self._glue = glue
        self._settings = settings
        self._frames_per_step = frames_per_step
        self._observer = observer
        self._position = Position()
        self._began_at = self._reported_at = time.monotonic()

    def run(self) -> None:
        target = self._settings.target_score
        for epoch in range(1, self._settings.epochs + 1):
            self._position.epoch = epoch
            self._train()
            self._tell_agent(f"finish_epoch {epoch}")
            if self._settings.test_length:
                score = self._test()
                if target is not None and score >= target:
                    return

    def _train(self) -> None:
        position, settings = self._position, self._settings
        cap = self._steps_in(settings.frame_cap) if settings.frame_cap else _MAX_STEP_LIMIT
        while (steps_left := position.epoch * settings.steps_per_epoch - position.step) > 0:
            episode = self._play(min(steps_left, cap))
            position.step += episode.steps
            position.frames += episode.frames
            self._report(score=episode.score)

    def _test(self) -> float:
        """As in a run of ours, every game that begins is played to its end or to the cap."""
        position, games, steps = self._position, [], 0
        self._tell_agent("start_testing")
        while steps < self._settings.test_length:
            games.append(self._play(self._steps_in(self._settings.test_frame_cap)))
            steps += games[-1].steps
            self._report(score=None, test_steps=steps, test_games=len(games))
        self._tell_agent(f"finish_testing {position.epoch}")
        position.seconds = time.monotonic() - self._began_at
        result = summarise(games, position, None, "")
        self._observer.tested(result)
        return result.reward_per_epoch

    def _play(self, most_steps: int) -> Episode:
        # RL-Glue counts the start as a step, and the terminal step as none.
        (flag,) = self._glue.call(Op.RL_EPISODE, min(most_steps + 1, _MAX_STEP_LIMIT))
        (counted,), (score,) = self._glue.call(Op.RL_NUM_STEPS), self._glue.call(Op.RL_RETURN)
        if flag != 1:
            self._tell_agent("episode_end")
        steps = max(counted - (flag != 1), 1)
        return Episode(0, score, steps, steps * self._frames_per_step, capped=flag == 0)

    def _steps_in(self, frames: int) -> int:
        return -(-frames // self._frames_per_step)

    def _tell_agent(self, text: str) -> None:
        self._glue.call(Op.RL_AGENT_MESSAGE, text)

    def _report(self, score: float | None, test_steps: int = 0, test_games: int = 0) -> None:
        if time.monotonic() - self._reported_at >= _PROGRESS_SECONDS:
            self._reported_at, position = time.monotonic(), self._position
            last_step = self._settings.epochs * self._settings.steps_per_epoch
            run = position.step, last_step, position.frames, score
            test = {"test_steps": test_steps, "test_games": test_games}
            self._observer.progress(Status(position.epoch, test_games > 0, *run, False, **test))


class ClassicRecords:
    def __init__(
        self, agent: BatchAgent, store: RunStore, observer: Observer, save_minutes: float
    ) -> None:
        self._records = EpochRecords(agent, store, observer)
        self._log = EpisodeLog(store, agent)
        self.agent_learns = True
        first_step = int(agent.metrics().get("step", 0))
        self._position = Position(first_step, first_step, epoch=0)
        self._test_games: list[Episode] | None = None  # None outside a test
        self._step_saved = first_step
        self._save_seconds, self._seconds_saved = 60 * save_minutes, 0.0
        self._began_at = time.monotonic()

    def follow_new_network(self) -> None:
        """The agent has been initialised anew: its totals begin again, and it knows of no test."""
        agent = self._records.agent
        self._log = EpisodeLog(self._records.store, agent)
        if self._test_games is not None:
            agent.message("start_testing")

    def add_round(self, played: VectorStep) -> None:
        self._position.seconds = time.monotonic() - self._began_at
        if self._test_games is not None:
            self._test_games += played.finished
            return
        if not self.agent_learns:
            return
        position = self._position
        position.step += played.steps
        position.frames += played.steps and sum(played.outcomes.frames)
        self._log.add_training(played, position)
        if position.seconds - self._seconds_saved >= self._save_seconds:  # against a kill
            self._seconds_saved = position.seconds
            self._records.add_network(dataclasses.replace(position, epoch=position.epoch + 1))
        if played.choices.stop_reason:
            raise GlueqError(played.choices.stop_reason)

    def obey(self, message: str) -> None:
        """Call this once the agent has heard the message."""
        match message.split():
            case ["start_testing"]:
                self._test_games = []
            case ["finish_epoch", *words]:
                self._position.epoch = _epoch(words, self._position.epoch + 1)
                self._write_network()
            case ["finish_testing", *words]:
                self._position.epoch = _epoch(words, self._position.epoch)
                games, self._test_games = self._test_games, None
                if games:
                    self._records.add_test(games, self._position)

    def finish(self) -> None:
        """Most experiments know none of these messages, and what they taught must not be lost."""
        if self._position.step > self._step_saved:
            self._position.epoch += 1
            self._write_network()

    def _write_network(self) -> None:
        self._step_saved = self._position.step
        self._records.add_network(self._position)


def _epoch(words: list[str], otherwise: int) -> int:
    """The number ends up in a file's name, so nothing but a number is taken from a message."""
    is_number = len(words) == 1 and words[0].isdecimal() and len(words[0]) <= 12
    return int(words[0]) if is_number else otherwise
