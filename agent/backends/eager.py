"""The plain way to run an update: at once, on tensors made for it."""

from typing import Any

import numpy as np
import torch

from glueq.agent.dqn.batch import to_batch
from glueq.agent.dqn.learner import QLearner, UpdateResult
from glueq.agent.replay.frame_buffer import Transitions
from glueq.agent.trees import tree_map


def train(learner: QLearner, transitions: Transitions, moves_target: bool = True) -> UpdateResult:
    """One update. If its loss is not finite, this raises before the weights change."""

    def record(result: UpdateResult) -> None:
        metrics = {name: value.item() for name, value in result.metrics.items()}
        priorities = result.priorities.cpu().numpy()
        learner.record(result.loss.item(), metrics, priorities, learner.updates - 1)

    network = learner.network
    batch, inputs, seed = learner.begin_update(
        to_batch(transitions, network.architecture), moves_target
    )
    tensors, inputs = to_tensors((batch, inputs), network.compute.device)
    return learner.update(tensors, inputs, seed, record)


def to_tensors(tree: Any, device: torch.device) -> Any:
    """Its arrays as tensors on the device. Numbers stay numbers."""
    return tree_map(
        lambda leaf: torch.from_numpy(leaf).to(device) if isinstance(leaf, np.ndarray) else leaf,
        tree,
    )


class EagerBackend:
    """`QueuedBackend`'s interface, for one update at a time."""

    most_updates = 1

    def __init__(self, learner: QLearner) -> None:
        self._learner = learner

    def submit(self, transitions: Transitions, updates: int) -> None:
        self._result = train(self._learner, transitions)

    def collect(self) -> np.ndarray:
        return self._result.priorities.cpu().numpy()
