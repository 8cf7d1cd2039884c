"""The run folder of an agent whose schedule is someone else's, told by deep_q_rl's messages."""

import dataclasses
import time

from glueq.experiment.episode_log import EpisodeLog
from glueq.experiment.observer import Observer
from glueq.experiment.records import EpochRecords, Position
from glueq.glue.errors import GlueqError
from glueq.glue.machine import Episode, Round
from glueq.glue.roles import BatchAgent
from glueq.storage.run_store import RunStore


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

    def add_round(self, played: Round) -> None:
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
