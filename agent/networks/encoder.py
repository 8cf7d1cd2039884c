"""The first stage of a network, from states to features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from glueq.agent.compute import Compute
from glueq.agent.networks.accelerated import accelerated, accelerated_image, has_plain_joint_layers
from glueq.agent.networks.branches import FlatBranch, ImageBranch, States, UsersBranches
from glueq.agent.networks.layers import Composite, Noise
from glueq.agent.networks.scaling import Scale
from glueq.agent.parts import Part
from glueq.storage.architecture import Architecture, input_name


class Encoder(Composite):
    """Runs a branch on each leaf of the observation, joins them, and applies the hidden layers.

    `layers` has the network's layers by name.
    """

    def __init__(
        self,
        architecture: Architecture,
        layers: Mapping[str, nn.Module],
        compute: Compute,
        part: Part | None,
    ) -> None:
        super().__init__()
        self.compute = compute
        self.first_own = len(architecture.observed_branches) if architecture.module else 0
        self.users = None
        if architecture.module and part:
            scales = [layers[input_name(index)] for index in range(self.first_own)]
            self.users = UsersBranches(architecture, scales, layers["module"], part)
        indices = range(self.first_own, len(architecture.branches))
        self.branches = nn.ModuleList(_branch(architecture, i, layers, compute) for i in indices)
        joint = [] if architecture.action_input else architecture.joint_layers()[:-1]
        hidden = [layers[layer.name] for layer in joint]
        is_plain = has_plain_joint_layers(architecture)
        self.hidden = nn.ModuleList(accelerated(hidden, compute) if is_plain else hidden)

    def forward(
        self, states: States, noise: Noise | None = None, jitters: Tensor | None = None
    ) -> Tensor:
        """Return the [B, F] features, in fp32."""
        with self.compute.autocast():
            encoded = [] if self.users is None else [self.users(states, jitters)]
            for index, branch in enumerate(self.branches, self.first_own):
                encoded.append(branch(states[index], jitters))
            x = encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)
            for layer in self.hidden:
                x = layer(x, noise) if noise else layer(x)
        return x.float()


def _branch(
    architecture: Architecture, index: int, layers: Mapping[str, nn.Module], compute: Compute
) -> nn.Module:
    spec, scale = architecture.branches[index], layers[input_name(index)]
    own = [layers[layer.name] for layer in architecture.branch_layers(index)[0]]
    count = len(spec.convolutions)
    dense = accelerated(own[count:], compute)
    if not count:
        return FlatBranch(spec, scale, dense)
    assert isinstance(scale, Scale)
    plain = ImageBranch(spec, scale, own[:count], dense, compute.dtype)
    return accelerated_image(plain, spec, compute)
