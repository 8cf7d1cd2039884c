"""The updates of an agent in a user's loop, which says when they happen and reads their results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from glueq.agent.backends.direct import DirectBackend
from glueq.agent.batch import Batch
from glueq.agent.learner import UpdateResult
from glueq.agent.network_agent import NetworkAgent
from glueq.agent.replay.buffer import ReplayBuffer

DrawBatches: TypeAlias = Callable[[int], Sequence[Batch[np.ndarray]]]


class Update(NamedTuple):
    """One that has been done."""

    batch: Batch[np.ndarray]
    reward_scale: float
    result: UpdateResult


class LoopTrainer:
    """It stands in for the agent's `Trainer`.

    Updates from a replay buffer wait until the user asks for them. Any other batch is of the
    latest steps, and would go stale, so it is learnt at once.
    """

    def __init__(self, agent: NetworkAgent[Any, Any], replay: ReplayBuffer | None) -> None:
        self._agent, self._replay = agent, replay
        self._draw: DrawBatches = lambda count: []
        self.due = 0
        self.latest: Update | None = None
        self._loss_sum, self._unreported = 0.0, 0

    @functools.cached_property
    def _backend(self) -> DirectBackend:
        """It is made late, since the tabular agent has no learner."""
        return DirectBackend(self._agent.learner)

    def train(self, updates: int, draw: DrawBatches) -> None:
        self.due, self._draw = self.due + updates, draw
        if self._replay is None:
            self.do_due()

    def synchronize(self) -> None:
        """No update is ever left running."""

    def do_due(self) -> None:
        """As in a run, they lapse while the replay buffer has no whole transition."""
        while self.due and (batches := self._draw(1)):
            priorities = self.update(batches[0]).priorities
            self._agent.take_priorities(self._replay, priorities.cpu().numpy())
        self.due = 0

    def update(self, batch: Batch[np.ndarray]) -> UpdateResult:
        """It takes the place of one that is due, if there is one."""
        self.due = max(self.due - 1, 0)
        result = self._backend.train(batch)
        self.latest = Update(batch, self._agent.progress.reward_scale, result)
        self._loss_sum += result.loss.item()
        self._unreported += 1
        return result

    def take_mean_loss(self) -> float | None:
        """That of the updates since the last call, if there were any."""
        mean = self._loss_sum / self._unreported if self._unreported else None
        self._loss_sum, self._unreported = 0.0, 0
        return mean
