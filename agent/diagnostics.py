"""The measures of training's health that every run logs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glueq.agent.networks.network import Network, States
from glueq.agent.optimizers import total_norm

INTERVAL_UPDATES = 100
"""They are measured this seldom so that they cost next to nothing."""

_DORMANT_SHARE = 0.025  # of the layer's mean activity, as in Sokar et al. 2023


@torch.no_grad()
def measure(
    network: Network,
    states: States,
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    td_errors: Tensor | None,
) -> dict[str, Tensor]:
    """Return those that apply. The gradients are from before any penalty or clipping."""
    measured = {"gradient_norm": total_norm(gradients), "weight_norm": total_norm(weights)}
    if td_errors is not None:
        measured["td_error"] = td_errors.abs().mean()
    if network.has_features and network.architecture.hidden:
        activity = network.features(states, {}).abs().mean(dim=0)
        measured["dormant_units"] = (activity <= _DORMANT_SHARE * activity.mean()).float().mean()
    return measured
