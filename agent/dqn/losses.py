"""The mathematics of Q-learning, as pure functions of tensors.

A discount is that of the next state's value: 0 at a terminal, but not at a time limit.
"""

import math

import torch
from torch import Tensor

from glueq.storage.architecture import Support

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
    offsets, gaps = moved[:, :, None] - atoms, atoms.diff()
    below, above = torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]])
    nearness = 1 - offsets.abs() / torch.where(offsets < 0, below, above)
    return (probabilities[:, :, None] * nearness.clamp(min=0)).sum(dim=1)


def share_beyond_atoms(
    returns: Tensor, discounts: Tensor, probabilities: Tensor, atoms: Tensor
) -> Tensor:
    """As above -> []: the share of samples that move over a quarter of their mass past the ends."""
    moved = returns[:, None] + discounts[:, None] * atoms
    beyond = (probabilities * ((moved < atoms[0]) | (moved > atoms[-1]))).sum(dim=1)
    return (beyond > 0.25).float().mean()


def gaussian_target(returns: Tensor, support: Support, deviation_atoms: float) -> Tensor:
    """[B] -> [B, Z]: each atom's share of a Gaussian about the return, cut off at the ends.

    With sinh spacing it is a Gaussian in the inverse sinh. Smoothing there multiplies the mean by
    a constant, which would act as a higher discount, so the return is first divided by that.
    """
    low, high, is_even = support.low, support.high, support.spacing == "even"
    low, high = (low, high) if is_even else (math.asinh(low), math.asinh(high))
    gap = (high - low) / (support.atoms - 1)
    deviation = deviation_atoms * gap
    if not is_even:
        growth = math.exp(deviation**2 / 2) * math.sinh(gap / 2) / (gap / 2)
        returns = (returns / growth).asinh()
    edges = torch.linspace(low - gap / 2, high + gap / 2, support.atoms + 1, device=returns.device)
    shares = ((edges - returns.clamp(low, high)[:, None]) / (deviation * math.sqrt(2))).erf().diff()
    return shares / shares.sum(dim=1, keepdim=True)


def categorical_loss(logits: Tensor, target: Tensor) -> Tensor:
    """[B, Z], [B, Z] -> [B]: the Kullback-Leibler divergence."""
    return (torch.xlogy(target, target) - target * logits.log_softmax(dim=1)).sum(dim=1)


def quantile_loss(quantiles: Tensor, targets: Tensor, clip_delta: float) -> Tensor:
    """[B, N], [B, N] -> [B]: summed over the quantiles, and averaged over the targets.

    Errors below `clip_delta` are squared (Huber). With 0, it is plain quantile regression.
    """
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    errors = targets[:, None, :] - quantiles[:, :, None]
    sizes = td_loss(errors, clip_delta) if clip_delta else errors.abs()
    return (sizes * (torch.where(errors < 0, 1 - levels, levels) / count)).sum(dim=(1, 2))


def log_policy(q_values: Tensor, legal: Tensor | None, temperature: float) -> Tensor:
    """[B, A], [B, A] -> [B, A]: of the softmax over the legal actions. The others have −∞."""
    logits = q_values / temperature
    return (logits if legal is None else logits.masked_fill(~legal, -torch.inf)).log_softmax(dim=1)


def munchausen_bonuses(log_policy: Tensor, temperature: float) -> Tensor:
    """For each log-probability, τ ln π(a), kept above −1."""
    return (temperature * log_policy).clamp(min=-1)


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
