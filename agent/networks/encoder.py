"""The first stage of a network, from states to features."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from glueq.agent.backends.native.coverage import covered_layers
from glueq.agent.backends.native.encoder import NativeEncoder
from glueq.agent.compute import Compute
from glueq.agent.networks.branches import (
    FlatBranch,
    ImageBranch,
    NativeBranch,
    States,
    UsersBranches,
)
from glueq.agent.networks.layers import Composite, Noise
from glueq.agent.networks.scaling import Scale
from glueq.agent.parts import Part
from glueq.storage.architecture import Architecture, Layer, input_name


class Encoder(Composite):
    """A branch for each leaf, their join, and the hidden layers. `layers` has them by name."""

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
        hidden = [] if architecture.action_input else architecture.joint_layers()[:-1]
        branches = []
        for index in range(self.first_own, len(architecture.branches)):
            covered = covered_layers(architecture, index) if compute.is_native else []
            branches.append(_branch(architecture, index, layers, compute, covered))
            hidden = [layer for layer in hidden if layer not in covered]
        self.branches = nn.ModuleList(branches)
        self.hidden = nn.ModuleList(layers[layer.name] for layer in hidden)

    def forward(
        self, states: States, noise: Noise | None = None, jitters: Tensor | None = None
    ) -> Tensor:
        """[B, F], in fp32."""
        with self.compute.autocast():
            encoded = [] if self.users is None else [self.users(states, jitters)]
            for index, branch in enumerate(self.branches, self.first_own):
                encoded.append(branch(states[index], jitters))
            x = encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)
            for layer in self.hidden:
                x = layer(x, noise) if noise else layer(x)
        return x.float()


def _branch(
    architecture: Architecture,
    index: int,
    layers: Mapping[str, nn.Module],
    compute: Compute,
    covered: Sequence[Layer],
) -> nn.Module:
    """The native kernels run the `covered` layers, which may go on past the branch's own."""
    spec, scale = architecture.branches[index], layers[input_name(index)]
    own = [layers[layer.name] for layer in architecture.branch_layers(index)[0]]
    if not (count := len(spec.convolutions)):
        return FlatBranch(spec, scale, own)
    assert isinstance(scale, Scale)
    if not covered:
        return ImageBranch(scale, own[:count], own[count:], compute.dtype)
    stack = nn.ModuleDict({layer.name: layers[layer.name] for layer in covered})
    plain = ImageBranch(scale, own[:count], list(stack.values())[count:], compute.dtype)
    kernels = NativeEncoder(covered, dict(stack.named_parameters()), compute)
    return NativeBranch(plain, kernels, own[len(covered) :])
