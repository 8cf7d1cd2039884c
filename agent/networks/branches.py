"""The modules that read the observations. Each takes frames and their jitters, and gives [B, F]."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from glueq.agent.kernels.sizes import DIFFERENCE_LIMIT, HALFWAY_DIFFERENCE, NEWEST_FRAME_GAIN
from glueq.agent.networks.jitter import jittered
from glueq.agent.networks.layers import Composite, Convolution
from glueq.agent.networks.scaling import Scale
from glueq.agent.networks.user_modules import encode, predict
from glueq.agent.parts import Part
from glueq.storage.architecture import Architecture, Branch

States: TypeAlias = Sequence[Tensor]
"""A tensor [B, history, *frame] for each branch, as `to_arrays` lays them out."""


class FlatBranch(Composite):
    """Scales and flattens the frames, and then applies any dense layers."""

    def __init__(self, spec: Branch, scale: nn.Module, dense: Sequence[nn.Module]) -> None:
        super().__init__()
        self.spec, self.scale, self.dense = spec, scale, nn.ModuleList(dense)

    def forward(self, frames: Tensor, jitters: Tensor | None = None) -> Tensor:
        x = _jittered_if_image(self.scale(frames), self.spec, jitters).flatten(1)
        for layer in self.dense:
            x = layer(x)
        return x


class ImageBranch(Composite):
    """Applies convolutions to images, and then any dense layers. Bytes are cast to `dtype`."""

    def __init__(
        self,
        spec: Branch,
        scale: Scale,
        convolutions: Sequence[nn.Module],
        dense: Sequence[nn.Module],
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.scale, self.dtype, self.reads_differences = scale, dtype, spec.reads_differences
        self.convolutions, self.dense = nn.ModuleList(convolutions), nn.ModuleList(dense)

    def forward(self, frames: Tensor, jitters: Tensor | None = None) -> Tensor:
        x = self.convolved(self.centred(frames, jitters))
        for layer in self.dense:
            x = layer(x)
        return x

    def convolved(self, x: Tensor) -> Tensor:
        """Apply the convolutions to the result of `centred`, and return [B, F] features."""
        divisor, (first, *later) = self.scale.deviation, self.convolutions
        x = first(x, divisor) if isinstance(first, Convolution) else first(x / divisor)
        for layer in later:
            x = layer(x)
        return x.flatten(1)

    def centred(self, frames: Tensor, jitters: Tensor | None) -> Tensor:
        """Return the first layer's input, before its division by the deviation.

        It maps [B, history, *frame] to [B, channels, rows, columns], with channels last in memory.
        """
        x = frames.movedim(1, 3).flatten(3).contiguous()  # a pixel's history becomes its channels
        if not x.is_floating_point():  # floats are centred before bf16 can round them
            x = x.to(self.dtype)
        if (mean := self.scale.mean) is not None:
            x = x - mean.to(x.dtype).reshape(*mean.shape[:2], -1).repeat(1, 1, frames.shape[1])
        if jitters is not None:
            x = jittered(x, jitters, row_axis=1)
        if self.reads_differences:
            x = _differences(x, frames.shape[4:].numel(), self.scale.deviation)
        return x.permute(0, 3, 1, 2)


class UsersBranches(Composite):
    """A user's module in place of the observed branches. It takes all of their states at once.

    An `--encoder` gives features, and a `--network-module` gives the Q-values themselves.
    """

    def __init__(
        self, architecture: Architecture, scales: Sequence[nn.Module], module: nn.Module, part: Part
    ) -> None:
        super().__init__()
        self.architecture, self.part = architecture, part
        self.scales, self.module = nn.ModuleList(scales), module

    def forward(self, states: States, jitters: Tensor | None = None) -> Tensor:
        specs = self.architecture.observed_branches
        by_leaf = {
            spec.leaf: _jittered_if_image(scale(frames), spec, jitters)
            for spec, scale, frames in zip(specs, self.scales, states, strict=False)
        }
        if self.architecture.has_own_layers:
            return encode(self.module, self.part, by_leaf)
        return predict(self.module, self.part, by_leaf, self.architecture.actions)


def _differences(x: Tensor, frame_channels: int, deviation: Tensor | float) -> Tensor:
    """Replace each frame but the newest by its difference from the next one, on the last axis.

    Whatever moves then stands out from any scenery. The differences are squashed, so that a faint
    sprite counts for nearly as much as a bright one.
    """
    changes = x[..., :-frame_channels] - x[..., frame_channels:]
    squashed = DIFFERENCE_LIMIT * changes / (changes.abs() / deviation + HALFWAY_DIFFERENCE)
    return torch.cat([squashed, NEWEST_FRAME_GAIN * x[..., -frame_channels:]], dim=-1)


def _jittered_if_image(x: Tensor, spec: Branch, jitters: Tensor | None) -> Tensor:
    return jittered(x, jitters, row_axis=2) if jitters is not None and spec.kind == "picture" else x
