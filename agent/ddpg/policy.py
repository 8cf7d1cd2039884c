"""DDPG's policy and its critics' opinion of it. Actions span −1 to 1 until they leave the agent."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glueq.agent.deploy.stored import PolicyContext
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.networks.network import Network, States
from glueq.agent.networks.preprocessing import Stacks
from glueq.agent.player import NO_STATE, Explorers, Player, PolicyState, Randoms
from glueq.glue.messages import Q_VALUES, Actions
from glueq.glue.spaces import Columns
from glueq.storage.action_layout import ActionLayout


def critic_values(critics: Sequence[Network], inputs: States, actions: Tensor) -> list[Tensor]:
    """[B] for each critic."""
    return [critic.forward([*inputs, actions[:, None]])[:, 0] for critic in critics]


class DeterministicPolicy:
    """With a `reward_scale`, each choice comes with the first critic's value of it."""

    combinations = 0
    first_state = NO_STATE

    def __init__(
        self,
        actor: Network,
        critics: Sequence[Network],
        layout: ActionLayout,
        reward_scale: float | None = None,
    ) -> None:
        self._actor, self._critics = actor, critics
        self._layout, self._reward_scale = layout, reward_scale

    def decide(
        self,
        stacks: Stacks,
        states: PolicyState,
        legal: np.ndarray | None,
        explorers: Explorers,
        randoms: Randoms,
    ) -> tuple[Actions, PolicyState]:
        actions = self.actions(stacks)
        for row, (random, _, _) in explorers.items():
            actions[row] = random.uniform(-1, 1, self._layout.continuous)
        if self._reward_scale is None:
            return Actions(self.to_columns(actions)), states
        values = self.values(stacks, actions) * np.float32(self._reward_scale)
        return Actions(self.to_columns(actions), {Q_VALUES: values}), states

    def actions(self, stacks: Stacks) -> np.ndarray:
        return np.tanh(self._actor.predict(stacks))

    @torch.no_grad()
    def values(self, stacks: Stacks, actions: np.ndarray | None = None) -> np.ndarray:
        """[B, 1]: of these actions, or else of the policy's own."""
        taken = torch.from_numpy(self.actions(stacks) if actions is None else actions)
        inputs = self._actor.inputs(stacks)
        (values,) = critic_values(self._critics[:1], inputs, taken.to(self._actor.compute.device))
        return values[:, None].cpu().numpy()

    def to_columns(self, actions: np.ndarray) -> Columns:
        return self._layout.to_columns(actions[:, :0], actions)


def open_player(context: PolicyContext) -> Player:
    """For a stored actor and its critics."""
    stored, layout = context.stored, ActionLayout(context.actions)
    networks = ActorCritic(stored, context.compute, context.part)
    scale = stored.reward_scale if context.gives_values else None
    return context.player(DeterministicPolicy(networks.actor, networks.critics, layout, scale))
