"""What PPO's and DDPG's agents and learners share."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from torch import nn

from glueq.agent.compute import Compute
from glueq.agent.hooks import Hooks
from glueq.agent.learner import BaseLearner
from glueq.agent.network_agent import NetworkAgent, Section
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.parts import UserParts
from glueq.agent.player import FrameStacker, Generators
from glueq.glue.messages import State
from glueq.glue.roles import Stateful
from glueq.storage.action_layout import ActionLayout


class ActorCriticLearner(BaseLearner):
    """It trains an actor and its critics."""

    def __init__(
        self, networks: ActorCritic, parts: UserParts, num_envs: int, seed: int, purpose: str
    ) -> None:
        hooks = Hooks(networks.actor, parts, seed, num_envs)
        super().__init__(networks.actor, hooks, seed, purpose)
        self.networks = networks

    def modules(self) -> Sequence[nn.Module]:
        return [self.networks.actor, *self.networks.critics]

    def set_input_statistics(self, statistics: Mapping[str, np.ndarray]) -> None:
        self.networks.set_input_statistics(statistics)

    def get_state(self) -> State:
        return super().get_state() | {"weights": self.finite(self.networks.get_state())}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.networks.set_state(state["weights"])


OwnLearner = TypeVar("OwnLearner", bound=ActorCriticLearner)


class ActorCriticAgent(NetworkAgent[Section, OwnLearner]):
    """It has an actor and critics, and explores with noise of its own in place of ε."""

    def build(self, compute: Compute) -> None:
        self.networks = self.learner.networks
        self.layout = ActionLayout(self.setup.task.actions)
        self.stacker = FrameStacker(self.first.architecture.history_frames)
        self.generators = Generators(self.setup.seed, "explore")

    def weights(self) -> dict[str, np.ndarray]:
        self.trainer.synchronize()
        return self.learner.finite(self.networks.get_state())

    def stateful_parts(self) -> dict[str, Stateful]:
        return super().stateful_parts() | {"stacker": self.stacker, "generators": self.generators}
