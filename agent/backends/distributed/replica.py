"""One rank's copy of the learner. All prepare the whole batch alike, and each learns from a share.

The gradients are summed over the ranks, so every copy takes the same step.
"""

import contextlib
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glueq.agent.backends.distributed.collectives import FlatBuffer, Link
from glueq.agent.batch import Batch, StepInputs
from glueq.agent.learner import BaseLearner, Prepared, UpdateResult
from glueq.agent.parts import Part
from glueq.agent.trees import slice_rows
from glueq.common.errors import BadInputError

_MOST_METRICS = 256  # more than the built-in losses and all of a user's parts can give


class Replica:
    """A `Learner`, so that any backend can run it."""

    can_be_captured = False  # it waits for the other ranks

    def __init__(self, learner: BaseLearner, link: Link) -> None:
        self.learner, self.compute, self._link = learner, learner.compute, link
        learner.reduce = self._reduce
        self._flat: dict[object, FlatBuffer] = {}
        self._rows, self._samples = slice(0, 0), 1

    def users_objects(self) -> list[tuple[Part, Any]]:
        return self.learner.users_objects()

    def prepare(self, batch: Batch[np.ndarray]) -> Prepared:
        self._share_buffers()
        batch, inputs, seed = self.learner.prepare(batch)
        rank, size, self._samples = self._link.rank, self._link.size, len(batch.actions)
        start, stop = (self._samples * each // size for each in (rank, rank + 1))
        self._rows = slice(start, stop)
        # A short rollout can leave a rank no sample. It takes one then, which counts for nothing.
        return slice_rows(batch, start, max(stop, start + 1)), inputs, seed + rank

    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        return self.learner.seeded(seed)

    def update(self, batch: Batch[Tensor], inputs: StepInputs) -> UpdateResult:
        own, device = self.learner.update(batch, inputs), self.compute.device
        names = sorted(own.metrics)
        key = zlib.crc32(repr(names).encode())
        numbers = torch.zeros(2 + _MOST_METRICS + self._samples, dtype=torch.float64)
        metrics, priorities = numbers[2 : 2 + len(names)], numbers[-self._samples :]
        numbers[0], numbers[1] = key, own.loss.item() * self._loss_share
        metrics[:] = torch.tensor([own.metrics[name].item() for name in names]) * self._share
        priorities[self._rows] = own.priorities.cpu()[: self._rows.stop - self._rows.start]
        self._link.add_up_on_host(numbers)
        if numbers[0] != key * self._link.size:
            raise BadInputError("with --learners, a loss must give the same metrics on every rank")
        loss, metrics, priorities = (
            x.float().to(device) for x in (numbers[1], metrics, priorities)
        )
        return UpdateResult(loss, priorities, dict(zip(names, metrics, strict=True)))

    def record(self, loss: float, metrics: Mapping[str, float], priorities: np.ndarray) -> None:
        if self._link.rank == 0:  # the agent alone logs and warns
            self.learner.record(loss, metrics, priorities)

    @property
    def _share(self) -> float:
        """This rank's, of the batch's samples."""
        return float((self._rows.stop - self._rows.start) / self._samples)

    @property
    def _loss_share(self) -> float:
        return float(self._share > 0) if self.learner.sums_losses else self._share

    def _reduce(self, loss: Tensor, gradients: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        flat = self._flat_for([loss, *gradients])
        flat.pack([loss, *gradients], self._loss_share)
        self._link.add_up(flat)
        return flat.views[0], flat.views[1:]

    def _share_buffers(self) -> None:
        """The agent's count for all: the inputs' statistics, and those of a user's modules."""
        modules = (*self.learner.modules(), self.learner.hooks)
        if buffers := [each for module in modules for each in module.buffers()]:
            flat = self._flat_for(buffers)
            flat.pack(buffers)
            self._link.broadcast(flat)
            flat.unpack(buffers)

    def _flat_for(self, tensors: list[Tensor]) -> FlatBuffer:
        form = tuple((each.shape, each.stride(), each.dtype) for each in tensors)
        if form not in self._flat:
            self._flat[form] = FlatBuffer(tensors)
        return self._flat[form]
