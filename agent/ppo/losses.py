"""PPO's mathematics."""

from collections.abc import Sequence

import torch
from torch import Tensor


def advantages(
    env_ids: Sequence[int],
    starts: Sequence[bool],
    rewards: Sequence[float],
    terminal: Sequence[bool],
    values: Sequence[float],
    discount: float,
    gae_lambda: float,
) -> dict[int, float]:
    """Generalised advantage estimates (Schulman et al. 2016), by record, from the last one back.

    The records are in order of time, and each has the reward that came with its observation. One
    that has no successor in its episode gets no estimate, but its value serves its predecessor.
    """
    estimates: dict[int, float] = {}
    for now, later in successors(env_ids, starts).items():
        future = values[later] + gae_lambda * estimates.get(later, 0.0)
        estimates[now] = rewards[later] + discount * future * (not terminal[later]) - values[now]
    return estimates


def successors(env_ids: Sequence[int], starts: Sequence[bool]) -> dict[int, int]:
    """Return the next record of each record that has one in its episode, from the last one back."""
    following: dict[int, int] = {}
    latest: dict[int, int] = {}  # by environment
    for now in reversed(range(len(env_ids))):
        later = latest.get(env_ids[now])
        if later is not None and not starts[later]:
            following[now] = later
        latest[env_ids[now]] = now
    return following


def clipped_objective(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """[B, keys], [B] -> [B]: the keys' mean of min(pÂ, clip(p, 1 ± clip)·Â), to be maximised."""
    advantages = advantages[:, None]
    clipped = ratios.clamp(1 - clip, 1 + clip)
    return torch.minimum(ratios * advantages, clipped * advantages).mean(dim=1)


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """[B] each -> the squared errors. With a `clip`, a greater change earns nothing."""
    if not clip:
        return (values - targets) ** 2
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - targets) ** 2, (clipped - targets) ** 2)
