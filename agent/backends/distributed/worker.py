"""A learner other than the agent. It keeps nothing from one update to the next."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Mapping

import msgspec
import torch

from glueq.agent.backends.distributed.collectives import BrokenLinkError, Link
from glueq.agent.backends.distributed.jobs import Job, make_job
from glueq.agent.backends.distributed.messages import Order, RankSetup, as_tensors
from glueq.agent.backends.distributed.rendezvous import POLL_SECONDS, Place, Rendezvous
from glueq.agent.backends.native.kernels import TORCH, choose_kernels
from glueq.agent.compute import Compute, choose_device
from glueq.agent.config import ComputeSettings
from glueq.common.errors import PeerLostError, StoppedError
from glueq.common.stopping import StopRequest
from glueq.glue.zmq.protocol import Failure


@dataclasses.dataclass
class WorkerRank:
    """A rank other than the agent's."""

    place: Place
    rank: int
    rank_on_host: int
    sources: Mapping[str, str]  # the SPECs of the user's parts

    def serve(self, stop: StopRequest) -> None:
        """Work in one process group after another. It stops on request only between them."""
        try:
            for rendezvous in map(self.place.rendezvous, itertools.count(1)):
                if not self._await_beginning(rendezvous, stop):
                    return
                self._take_part(rendezvous)
        except torch.distributed.DistNetworkError:
            raise PeerLostError("torchrun is gone from the agent's host") from None

    def _await_beginning(self, rendezvous: Rendezvous, stop: StopRequest) -> bool:
        rendezvous.arrive(self.rank)
        while not rendezvous.has_begun():
            if self.place.is_closed():
                return False
            if stop.signal_name:
                rendezvous.leave(self.rank, Failure.of(StoppedError(stop.signal_name), "learner"))
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _take_part(self, rendezvous: Rendezvous) -> None:
        """The agent explains every failure, so this only leaves word of its own."""
        with contextlib.ExitStack() as resources:
            try:
                link = Link(rendezvous.store, self.rank, self.place.size, self.place.is_one_host)
                resources.callback(link.close)
                job = self._prepare(link, resources)
                while True:
                    _obey(link, job, link.receive(Order | None))
            except BrokenLinkError:
                rendezvous.leave(self.rank, None)
            except Exception as error:
                rendezvous.leave(self.rank, Failure.of(error, "learner"))

    def _prepare(self, link: Link, resources: contextlib.ExitStack) -> Job:
        rank_setup: RankSetup = link.receive(RankSetup)
        device = torch.device("cpu")
        if rank_setup.gpu is not None:
            device = choose_device(f"cuda:{rank_setup.gpu + self.rank_on_host}")
        settings = ComputeSettings.take_from(rank_setup.settings)
        kernels = TORCH  # else each host takes the best instruction set that it has
        if rank_setup.gpu is None:
            kernels = choose_kernels(settings.kernels, rank_setup.precision)
        compute = Compute(
            device,
            rank_setup.precision,
            rank_setup.threads,
            settings.cudnn_deterministic,
            kernels,
            rank_setup.torch_threads,
        )
        resources.enter_context(compute.applied())
        job = make_job(rank_setup, compute, self.sources)
        if rank_setup.gpu is not None:
            link.use_gpus()
        link.reply(None)
        return job


def _obey(link: Link, job: Job, order: Order | None) -> None:
    if order is None:
        link.reply(None)
        return
    for weights, bundle in (job.weights[index] for index in order.changed_weights):
        link.broadcast(bundle)
        bundle.unpack(weights.tensors)
    received = msgspec.convert((order.shard, order.inputs), tuple[job.shard_type, job.inputs_type])  # type: ignore[name-defined]
    order.shard, order.inputs = as_tensors(received, job.compute.device)
    link.reply(job.carry_out(order))
    link.add_up(job.gradients)
