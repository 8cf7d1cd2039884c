"""A learner other than the agent. It keeps nothing from one update to the next."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Mapping

import torch

from glueq.agent.backends.distributed.collectives import BrokenLinkError, Link
from glueq.agent.backends.distributed.jobs import Job, briefed_job
from glueq.agent.backends.distributed.messages import Order, RankSetup, as_tensors
from glueq.agent.backends.distributed.rendezvous import POLL_SECONDS, Place, Rendezvous
from glueq.agent.backends.native.kernels import TORCH, choose_kernels
from glueq.agent.compute import Compute, choose_device
from glueq.agent.config import ComputeSettings
from glueq.glue.errors import PeerLostError, StoppedError
from glueq.glue.native.calls import Failure
from glueq.glue.stopping import StopRequest


@dataclasses.dataclass
class WorkerRank:
    place: Place
    rank: int
    rank_on_host: int
    code: Mapping[str, str]  # the SPECs of `loss` and `network_module`

    def serve(self, stop: StopRequest) -> None:
        """Work in one team after another. A request to stop is heeded only between them."""
        try:
            for meeting in map(self.place.meeting, itertools.count(1)):
                if not self._await_beginning(meeting, stop):
                    return
                self._take_part(meeting)
        except torch.distributed.DistNetworkError:
            raise PeerLostError("torchrun is gone from the agent's host") from None

    def _await_beginning(self, meeting: Rendezvous, stop: StopRequest) -> bool:
        meeting.arrive(self.rank)
        while not meeting.has_begun():
            if self.place.is_closed():
                return False
            if stop.signal_name:
                meeting.leave(self.rank, Failure.of(StoppedError(stop.signal_name), "learner"))
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _take_part(self, meeting: Rendezvous) -> None:
        """The agent explains every failure, so this only leaves word of its own."""
        with contextlib.ExitStack() as resources:
            try:
                link = Link(meeting.store, self.rank, self.place.size, self.place.is_one_host)
                resources.callback(link.close)
                job = self._prepare(link, resources)
                while True:
                    _obey(link, job, link.receive(Order | None))
            except BrokenLinkError:
                meeting.leave(self.rank, None)
            except Exception as error:
                meeting.leave(self.rank, Failure.of(error, "learner"))

    def _prepare(self, link: Link, resources: contextlib.ExitStack) -> Job:
        briefing: RankSetup = link.receive(RankSetup)
        device = torch.device("cpu")
        if briefing.gpu is not None:
            device, _ = choose_device(f"cuda:{briefing.gpu + self.rank_on_host}")
        settings = ComputeSettings.take_from(briefing.settings)
        kernels = TORCH  # else each host takes the best instruction set that it has
        if briefing.gpu is None:
            kernels = choose_kernels(settings.kernels, briefing.precision)
        compute = Compute(
            device,
            briefing.precision,
            briefing.threads,
            settings.cudnn_deterministic,
            kernels,
            briefing.torch_threads,
        )
        resources.enter_context(compute.applied())
        job = briefed_job(briefing, compute, self.code)
        if briefing.gpu is not None:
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
    order.shard = as_tensors(order.shard, job.compute.device)
    link.reply(job.carry_out(order))
    link.add_up(job.gradients)
