"""Resetting a network during training, so that its earliest data does not hold it back."""

import numpy as np

from glueq.agent.config import AgentConfig
from glueq.agent.networks.initialization import initial_weights
from glueq.agent.networks.network import Network
from glueq.agent.networks.user_modules import fresh_module_weights


def reset_weights(
    network: Network, config: AgentConfig, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """New values for the weights that are trained, as in BBF (Schwarzer et al. 2023).

    The layers after the branches are drawn afresh. The branches' own, and a user's module, keep
    `--reset-keep` of their weights and take the rest from a fresh draw.
    """
    architecture, old = network.architecture, network.get_weights()
    fresh = initial_weights(architecture, config.network, random)
    if architecture.module and network.part:
        fresh |= fresh_module_weights(architecture, network.part, int(random.integers(2**62)))
    weights = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            kept = config.learner.reset_keep if name.startswith(("branch", "module.")) else 0.0
            weights[name] = kept * old[name] + (1 - kept) * fresh[name]
    return weights
