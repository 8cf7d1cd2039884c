"""What PPO's and DDPG's agents share."""

from collections.abc import Mapping

import numpy as np

from glueq.agent.compute import Compute
from glueq.agent.network_agent import NetworkAgent, Section
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.player import FrameStacker, Generators
from glueq.glue.roles import Stateful
from glueq.storage.action_layout import ActionLayout


class ActorCriticAgent(NetworkAgent[Section]):
    """It has an actor and critics, and explores with noise of its own in place of ε."""

    def build(self, compute: Compute) -> None:
        self.networks = ActorCritic(self.first, compute, self.parts.encoder)
        self.layout = ActionLayout(self.setup.task.actions)
        self.stacker = FrameStacker(self.first.architecture.history_frames)
        self.generators = Generators(self.setup.seed, "explore")
        self.learning_rates = self.config.optimizer.learning_rate

    def set_input_statistics(self, statistics: Mapping[str, np.ndarray]) -> None:
        self.networks.set_input_statistics(statistics)

    def weights(self) -> dict[str, np.ndarray]:
        if not self.networks.is_finite():
            raise self.diverged("the weights are")
        return self.networks.get_state()

    def stateful_parts(self) -> dict[str, Stateful]:
        return super().stateful_parts() | {
            "networks": self.networks,
            "stacker": self.stacker,
            "generators": self.generators,
        }
