"""Updates that are queued on the device, and whose results are read a round later."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from glueq.agent.device.frames import DeviceFrames
from glueq.agent.device.graphs import CudaGraph
from glueq.agent.device.staging import Staging
from glueq.agent.learning import batches
from glueq.agent.learning.batches import SLOTS, Batch
from glueq.agent.learning.learner import QLearner
from glueq.agent.replay.history import Transitions

MOST_QUEUED_UPDATES = 32


class UpdateQueue:
    """Each `add` must be followed by a `collect` before the next."""

    def __init__(self, learner: QLearner, frames: DeviceFrames | None) -> None:
        self._learner, self._frames = learner, frames
        self._names: list[str] = []  # of the staged arrays; an action mask can turn up late
        self._results: list[Tensor] = []
        self._metric_names: list[list[str]] = []

    def add(self, transitions: Transitions, updates: int) -> None:
        """`transitions` holds the batches of this many updates, end to end."""
        learner = self._learner
        arrays = batches.flatten(transitions, learner.network.architecture)
        samples = len(transitions.actions) // updates
        for row in range(updates):
            batch = {name: each[row * samples :][:samples] for name, each in arrays.items()}
            batch |= learner.begin(samples)
            if list(batch) != self._names:
                self._build(batch)
            for name, value in batch.items():
                self._staging.arrays[name][row] = value
            # The host runs ahead, so this row is copied while the update before it runs.
            self._staging.upload(slice(row, row + 1))
            self._staging.select(row)
            self._results.append(self._run().clone())
            self._metric_names.append(self._latest_metric_names)

    def collect(self) -> np.ndarray:
        """Wait for the queued updates. Returns their priorities, end to end."""
        first_update, priorities = self._learner.updates - len(self._results), []
        sizes = [len(each) for each in self._results]
        rows = np.split(torch.cat(self._results).cpu().numpy(), np.cumsum(sizes)[:-1])
        for index, (row, names) in enumerate(zip(rows, self._metric_names, strict=True)):
            loss, *metrics = row[: 1 + len(names)].tolist()
            priorities.append(row[1 + len(names) :])
            named = dict(zip(names, metrics, strict=True))
            self._learner.account(loss, named, priorities[-1], first_update + index)
        self._results, self._metric_names = [], []
        return np.concatenate(priorities)

    def _build(self, batch: Batch) -> None:
        compute = self._learner.network.compute
        example = {
            name: each if isinstance(each, np.ndarray) else np.array(each, np.float32)
            for name, each in batch.items()
        }
        self._names = list(batch)
        self._staging = Staging(example, MOST_QUEUED_UPDATES, compute.device)
        self._run: Callable[[], Tensor] = self._update
        if compute.cuda_graphs and self._learner.can_be_captured:
            self._run = CudaGraph(self._update, "the update", compute.device)

    def _update(self) -> Tensor:
        batch: Batch = {}
        for name, tensor in self._staging.tensors.items():
            if name.endswith(SLOTS):
                assert self._frames is not None
                states = enumerate(self._frames.gather(tensor))
                batch |= {f"{name.removesuffix(SLOTS)}/{i}": each for i, each in states}
            else:
                batch[name] = tensor
        outcome, gradients = self._learner.gradients(batch)
        self._learner.apply(gradients, batch)
        self._latest_metric_names = list(outcome.metrics)
        numbers = torch.stack([outcome.loss, *outcome.metrics.values()])
        return torch.cat([numbers, outcome.priorities])
