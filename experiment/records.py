"""What an epoch leaves in the run folder: a network, a test's row, and perhaps a new best."""

import dataclasses
from collections.abc import Sequence

from glueq.experiment import scores
from glueq.experiment.observer import Observer
from glueq.experiment.wrappers import SharedWrappers
from glueq.glue.machine import Episode
from glueq.glue.roles import BatchAgent
from glueq.storage.logs import EpochRow
from glueq.storage.network_file import NetworkFile
from glueq.storage.run_store import RunStore


@dataclasses.dataclass
class Position:
    first_step: int = 0  # above 0 in a run that began from a network file
    step: int = 0
    epoch: int = 1
    frames: int = 0  # emulated in training, in this run
    episodes: int = 0  # ended in training
    episodes_before_epoch: int = 0
    epoch_has_begun: bool = False
    seconds: float = 0.0
    best_score: float | None = None
    # The epochs and target score with which a test ended the run. Changing either reopens it.
    target_met_with: tuple[int, float | None] | None = None

    def begin_next_epoch(self) -> None:
        self.epoch += 1
        self.episodes_before_epoch, self.epoch_has_begun = self.episodes, False


@dataclasses.dataclass
class EpochRecords:
    agent: BatchAgent
    store: RunStore
    observer: Observer
    protocol: str = ""
    wrappers: SharedWrappers | None = None

    def add_network(self, position: Position) -> bool:
        """Says whether the agent has one."""
        if (network := self.network()) is not None:
            self.store.write_epoch_network(position.epoch, network)
            if position.best_score is None:
                self.store.write_best_network(network)  # untested, the latest is the best guess
        return network is not None

    def add_test(self, games: Sequence[Episode], position: Position) -> EpochRow:
        mean_q = self.agent.metrics().get("mean_q")
        result = summarise(games, position, mean_q, self.protocol)
        self.store.results.append(result)
        self.observer.tested(result)
        if position.best_score is None or result.reward_per_epoch >= position.best_score:
            position.best_score = result.reward_per_epoch
            if (network := self.network()) is not None:
                self.store.write_best_network(network)
        return result

    def network(self) -> NetworkFile | None:
        """The agent's present one, with what the wrappers have learnt."""
        state = self.agent.network()
        if state is None:
            return None
        network = NetworkFile.from_state(state, "the agent's network")
        learnt = self.wrappers.trained if self.wrappers else None
        network.wrapper_state = learnt if learnt and (learnt.moments or learnt.attributes) else None
        return network


def summarise(
    games: Sequence[Episode], position: Position, mean_q: float | None, protocol: str
) -> EpochRow:
    game_scores = [game.score for game in games]
    return EpochRow(
        epoch=position.epoch,
        num_episodes=len(games),
        total_reward=sum(game_scores),
        reward_per_epoch=sum(game_scores) / len(games),
        mean_q=mean_q,
        step=position.step,
        frames=position.frames,
        best_reward=max(game_scores),
        standard_error=scores.standard_error(game_scores),
        capped_episodes=sum(game.capped for game in games),
        protocol=protocol,
        seconds=round(position.seconds, 3),
    )
