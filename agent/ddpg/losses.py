"""The losses of the actor and its critics, and the view through which they read the networks."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from glueq.agent.batch import Batch
from glueq.agent.ddpg.policy import critic_values
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.networks.network import States
from glueq.agent.views import Loss, NetworkView, Objective
from glueq.storage.action_layout import DEVIATION_BIAS, DEVIATION_WEIGHT, LOG_TEMPERATURE

# Names in a batch's `noise`: for the actions in its next states, and for those in its states.
TARGET_NOISE, ACTOR_NOISE = "target actions", "actions"

_LOG_DEVIATIONS = -20.0, 2.0


class ActorView(NetworkView):
    """The actor, with its critics, as a loss sees them."""

    def __init__(
        self,
        networks: ActorCritic,
        objective: Objective | None = None,
        discount: Tensor | None = None,
    ) -> None:
        super().__init__(networks.actor, has_gradient=objective is not None, discount=discount)
        self._critics, self._tensors, self.objective = networks.critics, networks.tensors, objective

    def __call__(self, states: States) -> Tensor:
        """[B, elements]: the actions, from −1 to 1."""
        return super().__call__(states).tanh()

    def values(self, states: States, actions: Tensor, critics: int | None = None) -> list[Tensor]:
        """[B] for each critic, or for the first few."""
        with self._gradient_mode():
            return critic_values(self._critics[:critics], states, actions)

    def least_values(self, states: States, actions: Tensor) -> Tensor:
        """[B]: the least of the critics' values."""
        return functools.reduce(torch.minimum, self.values(states, actions))

    def sample(self, states: States, normal: Tensor) -> tuple[Tensor, Tensor]:
        """A soft actor's actions for this standard normal noise, and their [B] log-densities."""
        with self._gradient_mode():
            layer = self._tensors[DEVIATION_WEIGHT], self._tensors[DEVIATION_BIAS]
            logs = functional.linear(self.features(states), *layer).clamp(*_LOG_DEVIATIONS)
            return squashed_normal(super().__call__(states), logs, normal)

    @property
    def log_temperature(self) -> Tensor:
        """[1]: the logarithm of α, the worth of a soft actor's entropy."""
        return self._tensors[LOG_TEMPERATURE]


def squashed_normal(means: Tensor, log_deviations: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
    """Return tanh(u) for u = mean + σ·normal, and its log-density, summed over the last axis."""
    drawn = torch.addcmul(means, log_deviations.exp(), normal)
    # log(1 − tanh²u) = 2·(log 2 + u − softplus(2u)), which stays finite where tanh u rounds to ±1.
    terms = 2 * (functional.softplus(2 * drawn) - drawn) - log_deviations - 0.5 * normal.square()
    constant = normal.shape[-1] * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
    return drawn.tanh(), terms.sum(dim=-1) - constant


def critics_loss(batch: Batch[Tensor], online: NetworkView, target: NetworkView) -> Loss:
    """The squared errors against r + γ · the least Q⁻(s', μ⁻(s') + noise)."""
    assert isinstance(online, ActorView) and isinstance(target, ActorView)
    actions = target(batch.next_states)
    if TARGET_NOISE in batch.noise:
        actions = (actions + batch.noise[TARGET_NOISE]).clamp(-1, 1)
    return _squared_errors(batch, online, target.least_values(batch.next_states, actions))


def actors_loss(batch: Batch[Tensor], online: NetworkView, target: NetworkView) -> Loss:
    """Minus the first critic's value of the actor's actions."""
    assert isinstance(online, ActorView)
    (values,) = online.values(batch.states, online(batch.states), critics=1)
    return Loss(-values, values)


def cloning_loss(batch: Batch[Tensor], online: NetworkView, target: NetworkView) -> Loss:
    """The mean square of the actor's distance from the recorded actions."""
    each = (online(batch.states) - batch.actions).square().mean(dim=1)
    return Loss(each, each, {"cloning_loss": each.mean()})


def offline_actors_loss(
    batch: Batch[Tensor], online: NetworkView, target: NetworkView, critic_weight: float
) -> Loss:
    """TD3+BC's: the cloning loss, and the usual one in units of the batch's mean |Q|."""
    own, cloning = actors_loss(batch, online, target), cloning_loss(batch, online, target)
    size = own.losses.detach().abs().mean().clamp(min=1e-8)
    return Loss(cloning.losses + critic_weight * own.losses / size, own.priorities, cloning.metrics)


def soft_critics_loss(batch: Batch[Tensor], online: NetworkView, target: NetworkView) -> Loss:
    """The squared errors against r + γ · (the least Q⁻(s', a') − α·log π(a'|s')), with a' ~ π."""
    assert isinstance(online, ActorView) and isinstance(target, ActorView)
    with torch.no_grad():
        actions, log_densities = online.sample(batch.next_states, batch.noise[TARGET_NOISE])
        least = target.least_values(batch.next_states, actions)
        next_values = least - online.log_temperature.exp() * log_densities
    return _squared_errors(batch, online, next_values)


def soft_actors_loss(
    batch: Batch[Tensor], online: NetworkView, target: NetworkView, target_entropy: float
) -> Loss:
    """α·log π(a|s) − the least Q(s, a), and a term that moves α until the entropy is as wanted."""
    assert isinstance(online, ActorView)
    actions, log_densities = online.sample(batch.states, batch.noise[ACTOR_NOISE])
    values = online.least_values(batch.states, actions)
    temperature, entropies = online.log_temperature.detach().exp(), -log_densities.detach()
    surplus = entropies - target_entropy * actions.shape[1]
    losses = temperature * log_densities - values + online.log_temperature * surplus
    return Loss(losses, values, {"entropy": entropies.mean(), "temperature": temperature[0]})


def _squared_errors(batch: Batch[Tensor], online: ActorView, next_values: Tensor) -> Loss:
    targets = torch.addcmul(batch.rewards, batch.discounts, next_values)
    errors = [each - targets for each in online.values(batch.states, batch.actions)]
    return Loss(functools.reduce(torch.add, map(torch.square, errors)), errors[0])
