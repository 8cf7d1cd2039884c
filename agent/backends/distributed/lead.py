"""Rank 0, the agent: it splits each batch among the ranks, and adds up their gradients."""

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
from glueq.agent.dqn.batch import SHARED, Batch
from glueq.agent.dqn.learner import Outcome, QLearner
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.ppo.learner import FIGURES, PpoLearner
from glueq.glue.errors import BadInputError, GlueqError, RoleFailedError
from glueq.glue.messages import AgentSetup
from glueq.glue.settings import flag
from glueq.storage.network_file import NetworkFile

_ROLL_CALL_SECONDS = 1.0
_INQUIRY_SECONDS = 3.0


class LeadRank:
    """It is over after any failure. A dead learner is a failed role, which a restart answers."""

    def __init__(self, crew: Ranks, job: Job, briefing: RankSetup) -> None:
        self._crew, self._job = crew, job
        self._others = range(1, crew.place.size)
        self._sent_versions: dict[int, list[int]] = {}
        self._link: Link | None = None
        with self._together():
            self._meeting = crew.place.next_meeting()
            while not self._meeting.have_arrived(self._others):
                self._raise_if_any_is_lost()
                time.sleep(POLL_SECONDS)
            self._meeting.begin()
            place, look = crew.place, self._raise_if_any_is_lost
            self._link = link = Link(self._meeting.store, 0, place.size, place.is_one_host, look)
            link.send_each([briefing for _ in self._others])
            if briefing.gpu is not None:
                link.use_gpus()
            link.replies(None)

    def close(self) -> None:
        self._crew.dismiss()  # first, or a call that is under way would hold up the link's end
        if self._link is not None:
            self._link.close()

    def call_roll(self) -> None:
        """Notice a death while no update is due, as in a test. Most calls do nothing."""
        if time.monotonic() - self._heard_at > _ROLL_CALL_SECONDS:
            assert self._link is not None
            with self._together():
                self._link.send_each([None for _ in self._others])
                self._link.replies(None)

    def gradients(self, batch: Batch, seed: int) -> tuple[Report, list[Tensor]]:
        """The whole batch's, in tensors that the next call overwrites."""
        job, link = self._job, self._link
        assert link is not None
        shards, sizes = split(batch, self._crew.place.size)
        shares = [float(size > 0) if job.sums_losses else size / sum(sizes) for size in sizes]
        changed = self._changed_weights()
        orders = [
            Order(as_arrays(shard) if rank else shard, share, seed + rank, changed)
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
        for rank, how in self._crew.deaths().items():
            raise RoleFailedError(f"learner {rank} is gone: {how}")
        for failure in filter(None, map(self._meeting.failure_of, self._others)):
            raise failure

    def _cause_of(self, error: BrokenLinkError) -> GlueqError:
        """One death breaks everyone's calls. Once the link is closed, the living say they left."""
        if self._link is not None:
            self._link.close()
        deadline = time.monotonic() + _INQUIRY_SECONDS
        while True:
            silent = [rank for rank in self._others if not self._meeting.has_left(rank)]
            self._raise_if_any_is_lost()
            if not silent:
                return RoleFailedError(f"the learners' connection broke: {error}")
            if time.monotonic() > deadline:
                return RoleFailedError(f"learner {silent[0]} is gone: it does not answer")
            time.sleep(POLL_SECONDS)


def split(batch: Batch, parts: int) -> tuple[list[Batch], list[int]]:
    """Runs of consecutive samples, whose sizes differ by one at most; and those sizes."""
    samples = next(len(each) for name, each in batch.items() if not name.startswith(SHARED))
    edges = list(itertools.pairwise(samples * part // parts for part in range(parts + 1)))
    shards = [
        {name: each if name.startswith(SHARED) else each[start:end] for name, each in batch.items()}
        for start, end in edges
    ]
    return shards, [end - start for start, end in edges]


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


_NO_CODE = {"loss": "", "network_module": ""}


def share_q_learning(learner: QLearner, setup: AgentSetup, code: Mapping[str, Any]) -> LeadRank:
    network = learner.network
    stored = NetworkFile(
        architecture=network.architecture,
        weights=network.get_weights(),
        task=setup.task,
        step=0,
        test_epsilon=0.0,
    )
    team = _form(QJob(learner), stored, setup, code, learner.frozen_layers)

    def gradients(batch: Batch, seed: int) -> tuple[Outcome, list[Tensor]]:
        report, gradients = team.gradients(batch, seed)
        priorities = as_tensors(report.per_sample, network.compute.device)["priorities"]
        metrics = {name: priorities.new_tensor(mean) for name, mean in report.metrics.items()}
        return Outcome(priorities.new_tensor(report.loss), priorities, metrics, None), gradients

    learner.team_gradients = gradients
    return team


def share_ppo(
    learner: PpoLearner, networks: ActorCritic, stored: NetworkFile, setup: AgentSetup
) -> LeadRank:
    team = _form(PpoJob(learner, networks), stored, setup, _NO_CODE)

    def gradients(batch: Batch) -> tuple[list[Tensor], Tensor]:
        report, gradients = team.gradients(batch, 0)
        return gradients, torch.tensor([report.metrics[name] for name in FIGURES])

    learner.team_gradients = gradients
    return team


def check_gpus(device: torch.device, learners: int, on_this_host: int) -> None:
    if device.type != "cuda":
        return
    first, found = device.index or 0, torch.cuda.device_count()
    if first + on_this_host > found:
        raise BadInputError(
            f"--learners {learners} and --device {device} need a GPU for each learner, from "
            f"cuda:{first} up, but torch finds {found}; lower --learners, or use --device cpu"
        )


def _form(
    job: Job,
    stored: NetworkFile,
    setup: AgentSetup,
    code: Mapping[str, Any],
    frozen_layers: Collection[str] = (),
) -> LeadRank:
    compute = job.compute
    briefing = RankSetup(
        stored.to_state(),
        list(frozen_layers),
        setup.settings,
        gpu=(compute.device.index or 0) if compute.device.type == "cuda" else None,
        precision=compute.precision,
        threads=compute.threads,
        torch_threads=compute.torch_threads,
    )
    return LeadRank(_recruit(compute, code), job, briefing)


def _recruit(compute: Compute, code: Mapping[str, Any]) -> Ranks:
    size = compute.learners
    for name, source in code.items():
        if not isinstance(source, str):
            raise BadInputError(
                f"--learners {size} and a Python object as {flag(name)} cannot combine: the "
                "other processes need a SPEC, such as file.py:Name"
            )
    if torchrun.learners():
        place = Place.of_torchrun()
        check_gpus(compute.device, size, place.size_on_host)
        return Ranks(place)
    check_gpus(compute.device, size, size)
    return ChildRanks(size, code)
