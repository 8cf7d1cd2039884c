"""A rank other than the agent. All that it knows, the agent can send it again."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Mapping

import numpy as np
import torch

from glueq.agent import registry
from glueq.agent.backends.distributed.collectives import BrokenLinkError, Link
from glueq.agent.backends.distributed.messages import NextUpdate, RankSetup
from glueq.agent.backends.distributed.rendezvous import POLL_SECONDS, Place, Rendezvous
from glueq.agent.backends.distributed.replica import Replica
from glueq.agent.compute import Compute, choose_device
from glueq.agent.config import ComputeSettings
from glueq.agent.kernels.library import TORCH, choose_kernels
from glueq.agent.learner import BaseLearner
from glueq.agent.trainer import Trainer
from glueq.agent.trees import tree_map
from glueq.common.errors import PeerLostError, StoppedError
from glueq.common.stopping import StopRequest
from glueq.glue.zmq.protocol import Failure
from glueq.storage.network_file import NetworkFile


@dataclasses.dataclass
class WorkerRank:
    """A rank other than the agent's."""

    place: Place
    rank: int
    rank_on_host: int
    sources: Mapping[str, str]  # the import paths of the user's parts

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
                replica = self._prepare(link, resources)
                trainer = Trainer(replica)
                while True:
                    if update := link.receive(NextUpdate | None):
                        _follow(trainer, replica.learner, update)
                    else:  # a roll call
                        link.wait_for_all()
            except BrokenLinkError:
                rendezvous.leave(self.rank, None)
            except Exception as error:
                rendezvous.leave(self.rank, Failure.of(error, "learner"))

    def _prepare(self, link: Link, resources: contextlib.ExitStack) -> Replica:
        rank_setup: RankSetup = link.receive(RankSetup)
        device = torch.device("cpu")
        if rank_setup.gpu is not None:
            device = choose_device(f"cuda:{rank_setup.gpu + self.rank_on_host}")
        settings = ComputeSettings.take_from(rank_setup.setup.settings)
        kernels = TORCH  # else each host takes the best instruction set that it has
        if rank_setup.gpu is None:
            kernels = choose_kernels(settings.kernels)
        compute = Compute(
            device,
            rank_setup.precision,
            rank_setup.threads,
            settings.cudnn_deterministic,
            kernels,
            rank_setup.torch_threads,
            rank_setup.queues_updates,
        )
        resources.enter_context(compute.applied())
        agent = registry.load(registry.AGENTS[rank_setup.agent].implementation)(self.sources)
        first = NetworkFile.from_state(rank_setup.first)
        replica = Replica(agent.open_replica(rank_setup.setup, first, compute), link)
        if rank_setup.gpu is not None:
            link.use_gpus()
        link.wait_for_all()
        return replica


def _follow(trainer: Trainer, learner: BaseLearner, update: NextUpdate) -> None:
    if update.state is not None:
        learner.set_state(update.state)
    if update.attributes is not None and learner.hooks.addon:
        learner.hooks.addon.set_attributes(update.attributes, learner.compute.device)
    learner.step, learner.episodes = update.step, update.episodes
    batch = tree_map(np.array, update.batch)  # a message's arrays are read-only
    trainer.train(1, lambda count: [batch])
    trainer.synchronize()
