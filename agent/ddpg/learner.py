"""DDPG's update, and TD3's three changes to it (Fujimoto et al. 2018)."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glueq.agent.config import OptimizerSettings
from glueq.agent.ddpg.config import DdpgSettings
from glueq.agent.ddpg.policy import critic_values
from glueq.agent.networks.actor_critic import ActorCritic, gradients_of
from glueq.agent.networks.network import Network, States
from glueq.agent.optimizers import Optimizer
from glueq.agent.parts import NO_PARTS, UserParts
from glueq.agent.replay.frame_buffer import Transitions
from glueq.common.seeding import generator, generator_state, set_generator_state
from glueq.glue.messages import State

_MOST_TARGET_NOISE = 2.5  # in its own deviations: TD3 clips a σ of 0.2 at 0.5


class _Trained:
    """Networks that one loss trains."""

    def __init__(
        self, networks: Sequence[Network], settings: OptimizerSettings, parts: UserParts
    ) -> None:
        self._parameters: list[Tensor] = [
            p for n in networks for p in n.parameters() if p.requires_grad
        ]
        self.optimizer = Optimizer(
            self._parameters, settings, networks[0].compute, parts.update_rule
        )

    def descend(self, loss: Tensor, learning_rate: float) -> None:
        self.optimizer.step(gradients_of(loss, self._parameters), learning_rate)


class DdpgLearner:
    """Trains the critics on each batch, and the actor on every `actor_delay`th."""

    def __init__(
        self,
        networks: ActorCritic,
        targets: ActorCritic,
        config: DdpgSettings,
        seed: int,
        parts: UserParts = NO_PARTS,
    ) -> None:
        self._networks, self._targets, self._config = networks, targets, config
        self._actor = _Trained([networks.actor], config.optimizer, parts)
        self._critics = _Trained(networks.critics, config.optimizer, parts)
        self._random = generator(seed, "target noise")
        self.updates, self.loss_total = 0, 0.0

    def update(self, batch: Transitions, learning_rate: float) -> np.ndarray | None:
        """The first critic's errors; or None, with nothing applied, if the loss is not finite."""
        networks = self._networks
        assert isinstance(batch.stacks, dict)
        inputs, targets = networks.actor.inputs(batch.stacks), self.target_values(batch)
        values = critic_values(networks.critics, inputs, self._tensor(batch.actions))
        errors = [each - targets for each in values]
        squares = functools.reduce(torch.add, map(torch.square, errors))
        loss = (squares if batch.weights is None else squares * self._tensor(batch.weights)).mean()
        if not math.isfinite(size := loss.item()):
            return None
        self._critics.descend(loss, learning_rate)
        self.updates += 1
        self.loss_total += math.sqrt(size)
        if self.updates % self._config.actor_delay == 0:
            self._improve_actor(inputs, learning_rate)
        return errors[0].numpy(force=True)

    @torch.no_grad()
    def target_values(self, batch: Transitions) -> Tensor:
        """r + γ · the least Q⁻(s', μ⁻(s') + noise)."""
        assert isinstance(batch.next_stacks, dict)
        inputs = self._targets.actor.inputs(batch.next_stacks)
        actions = self._targets.actor.forward(inputs).tanh()
        if self._config.target_noise:
            noise = self._random.standard_normal(tuple(actions.shape), np.float32)
            noise = self._config.target_noise * noise.clip(-_MOST_TARGET_NOISE, _MOST_TARGET_NOISE)
            actions = (actions + self._tensor(noise)).clamp(-1, 1)
        least = functools.reduce(
            torch.minimum, critic_values(self._targets.critics, inputs, actions)
        )
        return torch.addcmul(self._tensor(batch.returns), self._tensor(batch.discounts), least)

    def get_state(self) -> State:
        return {
            "targets": self._targets.get_state(),
            "actor": self._actor.optimizer.get_state(),
            "critics": self._critics.optimizer.get_state(),
            "generator": generator_state(self._random),
            "updates": self.updates,
            "loss_total": self.loss_total,
        }

    def set_state(self, state: State) -> None:
        self._targets.set_state(state["targets"])
        self._actor.optimizer.set_state(state["actor"])
        self._critics.optimizer.set_state(state["critics"])
        set_generator_state(self._random, state["generator"])
        self.updates, self.loss_total = state["updates"], state["loss_total"]

    def _improve_actor(self, inputs: States, learning_rate: float) -> None:
        actions = self._networks.actor.forward(inputs).tanh()
        (values,) = critic_values(self._networks.critics[:1], inputs, actions)
        self._actor.descend(-values.mean(), learning_rate)
        self._targets.move_towards(self._networks, self._config.target_tau)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._networks.compute.device)
