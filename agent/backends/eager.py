"""The plain way to run an update: at once, on tensors made for it."""

from collections.abc import Sequence

import numpy as np

from glueq.agent.batch import Batch
from glueq.agent.learner import Learner, UpdateResult
from glueq.agent.trees import to_tensors


def train(learner: Learner, batch: Batch[np.ndarray]) -> UpdateResult:
    """One update. If its loss is not finite, this raises before the weights change."""
    batch, inputs, seed = learner.prepare(batch)
    with learner.seeded(seed):
        result = learner.update(*to_tensors((batch, inputs), learner.compute.device))
    metrics = {name: value.item() for name, value in result.metrics.items()}
    learner.record(result.loss.item(), metrics, result.priorities.cpu().numpy())
    return result


class EagerBackend:
    """`QueuedBackend`'s interface, for one update at a time."""

    most_updates = 1

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def submit(self, batches: Sequence[Batch[np.ndarray]]) -> None:
        (batch,) = batches
        self._result = train(self._learner, batch)

    def collect(self) -> np.ndarray:
        return self._result.priorities.cpu().numpy()
