"""Each agent's gradients, as work that can be split. Every learner holds one `Job`."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glueq.agent.backends.distributed.collectives import FlatBuffer
from glueq.agent.backends.distributed.messages import Order, RankSetup, Report, as_arrays
from glueq.agent.compute import Compute
from glueq.agent.config import LearnerSettings
from glueq.agent.dqn.batch import Batch
from glueq.agent.dqn.learner import QLearner
from glueq.agent.dqn.objectives import UserLoss
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.parts import ModuleMaker, build_network
from glueq.agent.ppo.config import PpoSettings
from glueq.agent.ppo.learner import FIGURES, PpoLearner
from glueq.agent.ppo.policy import Distribution
from glueq.glue import user_code
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import PPO
from glueq.storage.network_file import NetworkFile

# Only the agent applies gradients, so the others need no memory for that.
_NO_UPDATE_STATE: dict[str, Any] = {"update_rule": "sgd", "momentum": 0.0, "average_steps": 0}


class WeightSet(NamedTuple):
    """Tensors that travel together."""

    tensors: list[Tensor]
    is_trained: bool  # and so is sent for every update


class Job(abc.ABC):
    def __init__(
        self,
        compute: Compute,
        parameters: Sequence[Tensor],
        weights: Sequence[WeightSet],
        sums_losses: bool,
    ) -> None:
        self.compute, self.sums_losses = compute, sums_losses
        self.weights = [(each, FlatBuffer(each.tensors)) for each in weights if each.tensors]
        self.gradients = FlatBuffer(parameters)

    def carry_out(self, order: Order) -> Report:
        """The order's shard holds tensors. Its share of the gradient is left in `gradients`."""
        if not order.share:  # a short rollout can have fewer samples than there are learners
            torch._foreach_zero_(self.gradients.buffers)
            return Report(0.0, {}, {})
        report, gradients = self._differentiate(order.shard, order.seed)
        self.gradients.pack(gradients, order.share)
        return report

    @abc.abstractmethod
    def _differentiate(self, shard: Batch, seed: int) -> tuple[Report, list[Tensor]]: ...


class QJob(Job):
    def __init__(self, learner: QLearner) -> None:
        self._learner = learner
        online, target = learner.network, learner.target_network
        weights = [WeightSet(list(online.tensors.values()), True)]
        if target is not online:
            # The input's statistics change at every step, and the rest seldom.
            for is_parameter in (True, False):
                tensors = [
                    each
                    for each in target.tensors.values()
                    if isinstance(each, torch.nn.Parameter) == is_parameter
                ]
                weights.append(WeightSet(tensors, False))
        super().__init__(online.compute, learner.parameters, weights, learner.sums_losses)

    def _differentiate(self, shard: Batch, seed: int) -> tuple[Report, list[Tensor]]:
        outcome, gradients = self._learner.own_gradients(shard, seed)
        metrics = {name: value.item() for name, value in outcome.metrics.items()}
        per_sample = as_arrays({"priorities": outcome.priorities})
        return Report(outcome.loss.item(), metrics, per_sample), gradients


class PpoJob(Job):
    def __init__(self, learner: PpoLearner, networks: ActorCritic) -> None:
        self._learner = learner
        weights = WeightSet(list(networks.tensors.values()), True)
        super().__init__(networks.compute, learner.parameters, [weights], sums_losses=False)

    def _differentiate(self, shard: Batch, seed: int) -> tuple[Report, list[Tensor]]:
        gradients, figures = self._learner.compute_gradients(shard)
        metrics = dict(zip(FIGURES, figures.tolist(), strict=True))
        return Report(0.0, metrics, {}), gradients  # its losses are among the figures


def briefed_job(briefing: RankSetup, compute: Compute, code: Mapping[str, str]) -> Job:
    """`code` has the SPECs on this learner's own command line."""
    stored = NetworkFile.from_state(briefing.network)
    settings = briefing.settings | _NO_UPDATE_STATE
    user_code.check_same_code(code, settings, "learner")
    if stored.agent == PPO:
        assert stored.task is not None
        networks = ActorCritic(stored, compute)
        distribution = Distribution(ActionLayout(stored.task.actions), compute.device)
        groups = PpoSettings.take_from(settings), LearnerSettings.take_from(settings)
        return PpoJob(PpoLearner(networks, distribution, *groups, 0), networks)
    maker = ModuleMaker.load(code["network_module"])
    loss = UserLoss(code["loss"], settings.get("loss_arg", ())) if code["loss"] else None
    network = build_network(stored.architecture, stored.weights, compute, maker)
    return QJob(QLearner(network, settings, 0, briefing.frozen_layers, loss))
