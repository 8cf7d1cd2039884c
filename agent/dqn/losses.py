"""The mathematics of Q-learning, as pure functions of tensors.

A discount is that of the next state's value: 0 at a terminal, but not at a time limit.
"""

import torch
from torch import Tensor

_BLEND_MARGIN = 0.1  # by which a bound must be broken to count


def best_action(q_values: Tensor, legal: Tensor | None = None) -> Tensor:
    """[B, A], [B, A] -> [B]: the legal action with the highest value."""
    if legal is not None:
        q_values = q_values.masked_fill(~legal, -torch.inf)
    return q_values.argmax(dim=1)


def of_action(values: Tensor, actions: Tensor) -> Tensor:
    """[B, A, ...], [B] -> [B, ...]"""
    places = actions.view(-1, *[1] * (values.ndim - 1))
    return values.gather(1, places.expand(-1, 1, *values.shape[2:])).squeeze(1)


def q_target(
    returns: Tensor,
    discounts: Tensor,
    q_next: Tensor,
    legal_next: Tensor | None = None,
    q_next_online: Tensor | None = None,
) -> Tensor:
    """[B], [B], [B, A] -> [B]. Given `q_next_online`, it picks the action: double Q-learning."""
    best = best_action(q_next if q_next_online is None else q_next_online, legal_next)
    return returns + discounts * of_action(q_next, best)


def td_loss(errors: Tensor, clip_delta: float) -> Tensor:
    """[B] -> [B]: ½δ², turning linear beyond `clip_delta` (Huber) unless that is 0.

    Clipping δ itself would give large errors no gradient at all.
    """
    if clip_delta == 0:
        return 0.5 * errors.square()
    return torch.nn.functional.huber_loss(
        errors, torch.zeros_like(errors), reduction="none", delta=clip_delta
    )


def categorical_target(
    returns: Tensor, discounts: Tensor, probabilities: Tensor, atoms: Tensor
) -> Tensor:
    """[B], [B], [B, Z], [Z] -> [B, Z]: each moved atom's chance, split between its neighbours."""
    moved = (returns[:, None] + discounts[:, None] * atoms).clamp(atoms[0], atoms[-1])
    nearness = 1 - (moved[:, :, None] - atoms).abs() / (atoms[1] - atoms[0])
    return (probabilities[:, :, None] * nearness.clamp(min=0)).sum(dim=1)


def categorical_loss(logits: Tensor, target: Tensor) -> Tensor:
    """[B, Z], [B, Z] -> [B]: the Kullback-Leibler divergence."""
    return (torch.xlogy(target, target) - target * logits.log_softmax(dim=1)).sum(dim=1)


def upper_bounds(q_earlier: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
    """An earlier step's value, less the rewards since. A discount of 0 marks no such step."""
    return torch.where(discounts > 0, (q_earlier - returns) / discounts, torch.inf)


def bound_penalty(q: Tensor, lower: Tensor, upper: Tensor, clip_delta: float) -> Tensor:
    """[B] each -> [B]: the loss of however far Q lies outside its bounds."""
    return td_loss((lower - q).relu(), clip_delta) + td_loss((q - upper).relu(), clip_delta)


def blended_target(
    q: Tensor, target: Tensor, lower: Tensor, upper: Tensor, weight: Tensor | float
) -> Tensor:
    """[B] each -> [B]: `weight` of the usual target, and the rest of the bounds that Q breaks."""
    below, above = q < lower - _BLEND_MARGIN, q > upper + _BLEND_MARGIN
    bound = torch.where(below, lower, torch.where(above, upper, target))
    bound = torch.where(below & above, (lower + upper) / 2, bound)
    return weight * target + (1 - weight) * bound
