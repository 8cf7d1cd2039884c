"""Each agent's gradients, as work that can be split. Every learner holds one `Job`."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glueq.agent.backends.distributed.collectives import FlatBuffer
from glueq.agent.backends.distributed.messages import Order, RankSetup, Report, as_arrays
from glueq.agent.compute import Compute
from glueq.agent.dqn.batch import Batch, StepInputs
from glueq.agent.dqn.config import DqnSettings
from glueq.agent.dqn.learner import QLearner
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.networks.network import Network
from glueq.agent.parts import UserParts, seeded_torch
from glueq.agent.ppo.config import PPO, PpoSettings
from glueq.agent.ppo.learner import METRICS, PpoLearner
from glueq.agent.ppo.policy import Distribution
from glueq.storage.action_layout import ActionLayout
from glueq.storage.network_file import NetworkFile

# Only the agent applies gradients, so the others need no memory for that.
_NO_UPDATE_STATE: dict[str, Any] = {"update_rule": "sgd", "momentum": 0.0, "average_steps": 0}


class WeightSet(NamedTuple):
    """Tensors that travel together."""

    tensors: list[Tensor]
    is_trained: bool  # and so is sent for every update


class Job(abc.ABC):
    """The gradient of one agent's loss."""

    shard_type: Any = dict[str, Any]
    inputs_type: Any = None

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
        report, gradients = self._differentiate(order)
        self.gradients.pack(gradients, order.share)
        return report

    @abc.abstractmethod
    def _differentiate(self, order: Order) -> tuple[Report, list[Tensor]]: ...


class QJob(Job):
    """Q-learning's gradients."""

    shard_type, inputs_type = Batch[Any], StepInputs

    def __init__(self, learner: QLearner) -> None:
        self._learner = learner
        online, target = learner.network, learner.target_network
        others = learner.user_modules.state_dict(keep_vars=True)
        weights = [WeightSet([*online.tensors.values(), *others.values()], True)]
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

    def _differentiate(self, order: Order) -> tuple[Report, list[Tensor]]:
        result, gradients = self._learner.compute_gradients(order.shard, order.inputs, order.seed)
        metrics = {name: value.item() for name, value in result.metrics.items()}
        per_sample = as_arrays({"priorities": result.priorities})
        return Report(result.loss.item(), metrics, per_sample), gradients


class PpoJob(Job):
    """PPO's gradients."""

    def __init__(self, learner: PpoLearner) -> None:
        self._learner, networks = learner, learner.networks
        weights = WeightSet(list(networks.tensors.values()), True)
        super().__init__(networks.compute, learner.parameters, [weights], sums_losses=False)

    def _differentiate(self, order: Order) -> tuple[Report, list[Tensor]]:
        with seeded_torch(order.seed, self.compute.device):
            gradients, values = self._learner.compute_gradients(order.shard)
        metrics = dict(zip(METRICS, values.tolist(), strict=True))
        return Report(0.0, metrics, {}), gradients  # its losses are among the metrics


def make_job(setup: RankSetup, compute: Compute, sources: Mapping[str, str]) -> Job:
    """`sources` has the import paths on this rank's own command line."""
    stored = NetworkFile.from_state(setup.network)
    section = PpoSettings if stored.agent == PPO else DqnSettings
    config = section.take_from(setup.settings | _NO_UPDATE_STATE)
    own = {name: spec for name, spec in sources.items() if name != "update_rule"}
    parts = UserParts.load(own, config, "learner")
    if isinstance(config, PpoSettings):
        assert stored.task is not None
        networks = ActorCritic(stored, compute, parts.encoder)
        distribution = Distribution(ActionLayout(stored.task.actions), compute.device)
        return PpoJob(PpoLearner(networks, distribution, config, 0))
    network = Network(stored.architecture, stored.weights, compute, parts.module)
    return QJob(QLearner(network, config, 0, parts, setup.frozen_layers))
