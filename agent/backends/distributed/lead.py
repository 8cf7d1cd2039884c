"""Rank 0, the agent: it starts the other ranks, sends them each batch, and explains any failure."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from glueq.agent.backends.distributed import torchrun
from glueq.agent.backends.distributed.collectives import BrokenLinkError, Link
from glueq.agent.backends.distributed.messages import NextUpdate, RankSetup
from glueq.agent.backends.distributed.rendezvous import POLL_SECONDS, ChildRanks, Place, Ranks
from glueq.agent.backends.distributed.replica import Replica
from glueq.agent.batch import Batch, StepInputs
from glueq.agent.compute import Compute
from glueq.agent.learner import BaseLearner, Prepared, UpdateResult
from glueq.common.errors import BadInputError, GlueqError, RoleFailedError
from glueq.common.settings import flag
from glueq.glue.messages import AgentSetup, State
from glueq.storage.network_file import NetworkFile

_ROLL_CALL_SECONDS = 1.0
_INQUIRY_SECONDS = 3.0


class LeadRank(Replica):
    """It is over after any failure. A dead learner is a failed role, which a restart answers."""

    def __init__(self, ranks: Ranks, learner: BaseLearner, rank_setup: RankSetup) -> None:
        self._ranks, self._sends_state = ranks, True
        self._others = range(1, ranks.place.size)
        self._close_link: Callable[[], None] = lambda: None
        with self._together():
            self._rendezvous = ranks.place.next_rendezvous()
            while not self._rendezvous.have_arrived(self._others):
                self._raise_if_any_is_lost()
                time.sleep(POLL_SECONDS)
            self._rendezvous.begin()
            place, look = ranks.place, self._raise_if_any_is_lost
            link = Link(self._rendezvous.store, 0, place.size, place.is_one_host, look)
            self._close_link = link.close
            super().__init__(learner, link)
            link.send(rank_setup)
            if rank_setup.gpu is not None:
                link.use_gpus()
            link.wait_for_all()

    def close(self) -> None:
        self._ranks.dismiss()  # first, or a call that is under way would hold up the link's end
        self._close_link()

    def check_alive(self) -> None:
        """Notice a death while no update is due, as in an evaluation. Most calls do nothing."""
        if time.monotonic() - self._heard_at > _ROLL_CALL_SECONDS:
            with self._together():
                self._link.send(None)
                self._link.wait_for_all()

    def send_state_again(self) -> None:
        """Make the next update begin by setting the other ranks' learners to this one's state."""
        self._sends_state = True

    def prepare(self, batch: Batch[np.ndarray]) -> Prepared:
        learner, addon = self.learner, self.learner.hooks.addon
        state = learner.get_state() if self._sends_state else None
        attributes, self._sends_state = addon.get_attributes() if addon else None, False
        with self._together():
            self._link.send(NextUpdate(batch, learner.step, learner.episodes, attributes, state))
            return super().prepare(batch)

    def update(self, batch: Batch[Tensor], inputs: StepInputs) -> UpdateResult:
        with self._together():
            return super().update(batch, inputs)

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
        self._close_link()
        deadline = time.monotonic() + _INQUIRY_SECONDS
        while True:
            silent = [rank for rank in self._others if not self._rendezvous.has_left(rank)]
            self._raise_if_any_is_lost()
            if not silent:
                return RoleFailedError(f"the learners' connection broke: {error}")
            if time.monotonic() > deadline:
                return RoleFailedError(f"learner {silent[0]} is gone: it does not answer")
            time.sleep(POLL_SECONDS)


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


def start_ranks(
    agent: str,
    setup: AgentSetup,
    first: NetworkFile,
    learner: BaseLearner,
    sources: Mapping[str, Any],
) -> LeadRank:
    """Return the agent's learner as one of several, each of which has built its copy."""
    compute = learner.compute
    # Of the files that the agent began from, the others need only know whether there was a network.
    network = None if setup.network is None else cast(State, {})
    rank_setup = RankSetup(
        agent,
        msgspec.structs.replace(setup, network=network, donor=None, files={}),
        first.to_state(),
        gpu=(compute.device.index or 0) if compute.device.type == "cuda" else None,
        precision=compute.precision,
        threads=compute.threads,
        torch_threads=compute.torch_threads,
        queues_updates=compute.queues_updates,
    )
    return LeadRank(_recruit(compute, sources), learner, rank_setup)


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
