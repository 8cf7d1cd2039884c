"""Rank 0, the agent: it splits each batch among the ranks, and adds up their gradients.

Where the batch's loss is a mean, each gradient is weighted by its shard's size. Penalties, clipping
and the optimizer's step follow on rank 0 alone. Shards travel through the CPU, also on GPUs.
"""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glueq.agent.backends.distributed import torchrun
from glueq.agent.backends.distributed.collectives import BrokenLinkError, Link
from glueq.agent.backends.distributed.jobs import Job, PpoJob, QJob
from glueq.agent.backends.distributed.messages import (
    Order,
    RankSetup,
    Report,
    as_arrays,
    as_tensors,
)
from glueq.agent.backends.distributed.rendezvous import POLL_SECONDS, ChildRanks, Place, Ranks
from glueq.agent.compute import Compute
from glueq.agent.dqn.batch import Batch, StepInputs
from glueq.agent.dqn.learner import QLearner, UpdateResult
from glueq.agent.ppo.learner import METRICS, PpoLearner
from glueq.agent.trees import slice_rows, tree_leaves
from glueq.common.errors import BadInputError, GlueqError, RoleFailedError
from glueq.common.seeding import generator
from glueq.common.settings import flag
from glueq.glue.messages import AgentSetup
from glueq.storage.network_file import NetworkFile

_ROLL_CALL_SECONDS = 1.0
_INQUIRY_SECONDS = 3.0


class LeadRank:
    """It is over after any failure. A dead learner is a failed role, which a restart answers."""

    def __init__(self, ranks: Ranks, job: Job, rank_setup: RankSetup) -> None:
        self._ranks, self._job = ranks, job
        self._others = range(1, ranks.place.size)
        self._sent_versions: dict[int, list[int]] = {}
        self._link: Link | None = None
        with self._together():
            self._rendezvous = ranks.place.next_rendezvous()
            while not self._rendezvous.have_arrived(self._others):
                self._raise_if_any_is_lost()
                time.sleep(POLL_SECONDS)
            self._rendezvous.begin()
            place, look = ranks.place, self._raise_if_any_is_lost
            self._link = link = Link(self._rendezvous.store, 0, place.size, place.is_one_host, look)
            link.send_each([rank_setup for _ in self._others])
            if rank_setup.gpu is not None:
                link.use_gpus()
            link.replies(None)

    def close(self) -> None:
        self._ranks.dismiss()  # first, or a call that is under way would hold up the link's end
        if self._link is not None:
            self._link.close()

    def check_alive(self) -> None:
        """Notice a death while no update is due, as in an evaluation. Most calls do nothing."""
        if time.monotonic() - self._heard_at > _ROLL_CALL_SECONDS:
            assert self._link is not None
            with self._together():
                self._link.send_each([None for _ in self._others])
                self._link.replies(None)

    def gradients(self, batch: Any, inputs: Any, seed: int) -> tuple[Report, list[Tensor]]:
        """The whole batch's, in tensors that the next call overwrites."""
        job, link = self._job, self._link
        assert link is not None
        shards, sizes = split(batch, self._ranks.place.size)
        shares = [float(size > 0) if job.sums_losses else size / sum(sizes) for size in sizes]
        changed = self._changed_weights()
        sent_inputs = as_arrays(inputs)
        orders = [
            Order(
                *((as_arrays(shard), sent_inputs) if rank else (shard, inputs)),
                share,
                seed + rank,
                changed,
            )
            for rank, (shard, share) in enumerate(zip(shards, shares, strict=True))
        ]
        with self._together():
            link.send_each(orders[1:])
            for weights, bundle in (job.weights[index] for index in changed):
                bundle.pack(weights.tensors)
                link.broadcast(bundle)
            reports = [job.carry_out(orders[0]), *link.replies(Report)]
            link.add_up(job.gradients)
        return _combined(reports, sizes, shares), job.gradients.views

    def _changed_weights(self) -> list[int]:
        changed = []
        for index, (weights, _) in enumerate(self._job.weights):
            versions = [each._version for each in weights.tensors]  # torch counts writes
            if weights.is_trained or versions != self._sent_versions.get(index):
                self._sent_versions[index] = versions
                changed.append(index)
        return changed

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        try:
            try:
                yield
            except BrokenLinkError as error:
                raise self._cause_of(error) from None
        except BaseException:
            self.close()
            raise
        self._heard_at = time.monotonic()

    def _raise_if_any_is_lost(self) -> None:
        for rank, how in self._ranks.deaths().items():
            raise RoleFailedError(f"learner {rank} is gone: {how}")
        for failure in filter(None, map(self._rendezvous.failure_of, self._others)):
            raise failure

    def _cause_of(self, error: BrokenLinkError) -> GlueqError:
        """One death breaks everyone's calls. Once the link is closed, the living say they left."""
        if self._link is not None:
            self._link.close()
        deadline = time.monotonic() + _INQUIRY_SECONDS
        while True:
            silent = [rank for rank in self._others if not self._rendezvous.has_left(rank)]
            self._raise_if_any_is_lost()
            if not silent:
                return RoleFailedError(f"the learners' connection broke: {error}")
            if time.monotonic() > deadline:
                return RoleFailedError(f"learner {silent[0]} is gone: it does not answer")
            time.sleep(POLL_SECONDS)


def split(batch: Any, parts: int) -> tuple[list[Any], list[int]]:
    """Runs of consecutive samples, whose sizes differ by one at most; and those sizes."""
    samples = len(tree_leaves(batch)[0])
    edges = list(itertools.pairwise(samples * part // parts for part in range(parts + 1)))
    return [slice_rows(batch, *pair) for pair in edges], [end - start for start, end in edges]


def _combined(reports: Sequence[Report], sizes: Sequence[int], shares: Sequence[float]) -> Report:
    metrics: dict[str, float] = {}
    for report, size in zip(reports, sizes, strict=True):
        for name, mean in report.metrics.items():
            metrics[name] = metrics.get(name, 0.0) + mean * size / sum(sizes)
    rows = [report.per_sample for report in reports if report.per_sample]
    return Report(
        sum(report.loss * share for report, share in zip(reports, shares, strict=True)),
        metrics,
        {name: np.concatenate([each[name] for each in rows]) for name in reports[-1].per_sample},
    )


def distribute_q_learning(
    learner: QLearner, stored: NetworkFile, setup: AgentSetup, sources: Mapping[str, Any]
) -> LeadRank:
    """From now on, the learner's gradients come from all ranks."""
    lead = _start(QJob(learner), stored, setup, sources, learner.frozen_layers)

    def gradients(
        batch: Batch[Tensor], inputs: StepInputs, seed: int
    ) -> tuple[UpdateResult, list[Tensor]]:
        report, gradients = lead.gradients(batch, inputs, seed)
        priorities = as_tensors(report.per_sample, learner.network.compute.device)["priorities"]
        metrics = {name: priorities.new_tensor(mean) for name, mean in report.metrics.items()}
        return UpdateResult(
            priorities.new_tensor(report.loss), priorities, metrics, None
        ), gradients

    learner.gradients = gradients
    return lead


def distribute_ppo(
    learner: PpoLearner, stored: NetworkFile, setup: AgentSetup, sources: Mapping[str, Any]
) -> LeadRank:
    """From now on, the learner's gradients come from all ranks."""
    lead = _start(PpoJob(learner), stored, setup, sources)

    def gradients(batch: dict[str, Tensor]) -> tuple[list[Tensor], Tensor]:
        seed = int(generator(setup.seed, "ranks", learner.updates).integers(2**62))
        report, gradients = lead.gradients(batch, None, seed)
        return gradients, torch.tensor([report.metrics[name] for name in METRICS])

    learner.gradients = gradients
    return lead


def check_gpus(device: torch.device, learners: int, on_this_host: int) -> None:
    """Refuse more ranks on this host than it has GPUs."""
    if device.type != "cuda":
        return
    first, found = device.index or 0, torch.cuda.device_count()
    if first + on_this_host > found:
        raise BadInputError(
            f"--learners {learners} and --device {device} need a GPU for each learner, from "
            f"cuda:{first} up, but torch finds {found}; lower --learners, or use --device cpu"
        )


def _start(
    job: Job,
    stored: NetworkFile,
    setup: AgentSetup,
    sources: Mapping[str, Any],
    frozen_layers: Collection[str] = (),
) -> LeadRank:
    compute = job.compute
    rank_setup = RankSetup(
        stored.to_state(),
        list(frozen_layers),
        setup.settings,
        gpu=(compute.device.index or 0) if compute.device.type == "cuda" else None,
        precision=compute.precision,
        threads=compute.threads,
        torch_threads=compute.torch_threads,
    )
    return LeadRank(_recruit(compute, sources), job, rank_setup)


def _recruit(compute: Compute, sources: Mapping[str, Any]) -> Ranks:
    size = compute.learners
    for name, source in sources.items():
        if not isinstance(source, str):
            raise BadInputError(
                f"--learners {size} and a Python object as {flag(name)} cannot combine: the "
                "other processes need an import path, such as file.py:Name"
            )
    if torchrun.learners():
        place = Place.of_torchrun()
        check_gpus(compute.device, size, place.size_on_host)
        return Ranks(place)
    check_gpus(compute.device, size, size)
    return ChildRanks(size, sources)
