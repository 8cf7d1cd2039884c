"""PPO's and DDPG's networks: an actor, its critics, and their first weights."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from glueq.agent.compute import Compute
from glueq.agent.config import NetworkSettings
from glueq.agent.networks.initialization import initial_weights
from glueq.agent.networks.network import QNetwork
from glueq.agent.registry import plan_actor
from glueq.glue.messages import AgentSetup
from glueq.glue.seeding import generator
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import LOG_DEVIATION, PPO, critic_architecture, critic_prefix
from glueq.storage.network_file import NetworkFile

_FIRST_OUTPUT_GAIN = 0.01  # so that the first policy prefers nothing
_FIRST_DEVIATION = 0.5  # where actions span −1 to 1


class ActorCritic:
    def __init__(self, stored: NetworkFile, compute: Compute) -> None:
        self.compute = compute
        critic = critic_architecture(stored.agent, stored.architecture)
        architectures = {"": stored.architecture}
        architectures |= {critic_prefix(index): critic for index in range(stored.critics)}
        self._networks = {
            prefix: QNetwork(
                each,
                {name: stored.weights[prefix + name] for name in each.weight_shapes()},
                compute,
            )
            for prefix, each in architectures.items()
        }
        self.actor, *self.critics = self._networks.values()
        self.tensors: dict[str, Tensor] = {
            prefix + name: tensor
            for prefix, network in self._networks.items()
            for name, tensor in network.tensors.items()
        }
        if LOG_DEVIATION in stored.weights:
            deviation = torch.tensor(stored.weights[LOG_DEVIATION], device=compute.device)
            self.tensors[LOG_DEVIATION] = torch.nn.Parameter(deviation)

    def follow(self, other: "ActorCritic", share: float) -> None:
        for prefix, network in self._networks.items():
            network.follow(other._networks[prefix], share)

    def set_input_statistics(self, statistics: Mapping[str, np.ndarray]) -> None:
        for network in self._networks.values() if statistics else ():
            network.set_weights(statistics)

    def get_state(self) -> dict[str, np.ndarray]:
        """The weights, named as in a network file."""
        return {
            name: np.array(tensor.detach().cpu().numpy(), order="C")
            for name, tensor in self.tensors.items()
        }

    @torch.no_grad()
    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(torch.tensor(state[name]))


def untrained_file(agent: str, setup: AgentSetup, critics: int) -> NetworkFile:
    settings, layout = NetworkSettings.take_from(setup.settings), ActionLayout(setup.task.actions)
    actor, critics = plan_actor(agent, setup.task, settings, critics)

    random = generator(setup.seed, "weights")
    weights = initial_weights(actor, settings, random)
    weights["output.weight"] *= _FIRST_OUTPUT_GAIN
    if actor.output_bias:
        weights["output.bias"][:] = 0
    for index in range(critics):
        own = initial_weights(critic_architecture(agent, actor), settings, random)
        weights |= {critic_prefix(index) + name: array for name, array in own.items()}
    if agent == PPO and layout.reals:
        weights[LOG_DEVIATION] = np.full(layout.reals, math.log(_FIRST_DEVIATION), np.float32)
    return NetworkFile(
        agent=agent,
        architecture=actor,
        critics=critics,
        weights=weights,
        task=setup.task,
        step=0,
        test_epsilon=0.0,
    )


def gradients_of(loss: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """Each is laid out in memory as its parameter is, which the fused update rules assume."""
    return [
        gradient if gradient.stride() == own.stride() else torch.empty_like(own).copy_(gradient)
        for own, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True)
    ]
