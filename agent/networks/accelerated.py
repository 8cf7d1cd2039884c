"""Putting the CPU kernels in the place of the layers that they cover, as a network is built."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from glueq.agent.compute import Compute
from glueq.agent.kernels.passes import covers
from glueq.agent.kernels.recurrence import Recurrence
from glueq.agent.kernels.stack import Pixels, Stack
from glueq.agent.networks.branches import ImageBranch
from glueq.agent.networks.core import Core, UnrolledCore
from glueq.agent.networks.layers import Composite, Convolution, Dense, Noise, ResidualStage
from glueq.storage import architecture as specs
from glueq.storage.architecture import Architecture, Branch

_MOST_SMALL_WEIGHTS = 2**16


def accelerated(layers: Sequence[nn.Module], compute: Compute) -> list[nn.Module]:
    """Return dense layers, with one module on the kernels for each run that they cover."""
    runs = itertools.groupby(layers, lambda layer: _is_covered(layer, compute))
    return [
        module
        for is_covered, run in runs
        for module in ([DenseOnKernels(list(run), compute)] if is_covered else run)
    ]


def accelerated_image(plain: ImageBranch, spec: Branch, compute: Compute) -> nn.Module:
    """Return the branch, with its layers on feature maps on the kernels if they cover them all."""
    if all(_is_covered(layer, compute) for layer in plain.convolutions):
        return ImageOnKernels(plain, spec, compute)
    return plain


def unrolled(core: Core, compute: Compute) -> UnrolledCore:
    """Return the core's pass over sequences, on the kernels if there are any."""
    return CoreOnKernels(core, compute) if compute.has_kernels else UnrolledCore(core)


def laid_out(layer: nn.Module, compute: Compute) -> nn.Module:
    """Return a new layer, with a large dense one's weights stored input by input for the kernels.

    Their forward pass then has nothing to transpose, and reads no weight of an input that is zero.
    """
    if (
        compute.has_kernels
        and isinstance(layer, Dense)
        and layer.weight.numel() > _MOST_SMALL_WEIGHTS
    ):
        layer.weight.data = layer.weight.data.T.contiguous().T
    return layer


def has_plain_joint_layers(architecture: Architecture) -> bool:
    """Whether the layers after the join read only their input, as the kernels' layers do."""
    return not (architecture.noisy or architecture.dropout or architecture.action_input)


def covered_multiplications(architecture: Architecture) -> int:
    """Return that part of `Architecture.multiplications`."""
    layers = architecture.layers()
    if layers and not has_plain_joint_layers(architecture):
        joint = architecture.joint_layers()
        layers = [layer for layer in layers if layer not in joint]
    return sum(layer.multiplications for layer in layers if covers(layer.spec))


class DenseOnKernels(Composite):
    """[B, inputs] -> [B, units]. Anything else that a user's loss passes goes to the layers."""

    def __init__(self, layers: Sequence[Any], compute: Compute) -> None:
        super().__init__()
        self.layers, self.stack = nn.ModuleList(layers), _stack_of(layers, compute)
        self.input_shape = layers[0].weight.shape[1:]

    def forward(self, x: Tensor, noise: Noise | None = None) -> Tensor:
        if x.shape[1:] != self.input_shape or x.dtype != torch.float32:
            return self.on_torch(x)
        return self.stack(x.contiguous(), self.on_torch)

    def on_torch(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class ImageOnKernels(Composite):
    """The kernels read bytes themselves. Torch first centres floats, and any other frames."""

    def __init__(self, plain: ImageBranch, spec: Branch, compute: Compute) -> None:
        super().__init__()
        self.plain, self.stack = plain, _stack_of(list(plain.convolutions), compute)
        self.frame_shape, scale = spec.frame_shape, plain.scale
        self.channels = self.stack.weights[0].shape[1]
        self.mean = torch.zeros(spec.frame_shape) if scale.mean is None else scale.mean
        self.divisor = torch.as_tensor(scale.deviation, dtype=torch.float32)

    def forward(self, frames: Tensor, jitters: Tensor | None = None) -> Tensor:
        plain, pixel_bytes = self.plain, frames.shape[4:].numel()
        if frames.shape[2:] != self.frame_shape or frames.shape[1] * pixel_bytes != self.channels:
            return plain(frames, jitters)
        if frames.dtype == torch.uint8:
            if not frames[:1, :1].is_contiguous():  # as after a user's own flip
                frames = frames.contiguous()
            pixels = Pixels(
                self.mean, self.divisor, None if jitters is None else jitters.contiguous()
            )
            by_pixel = frames.view(*frames.shape[:4], pixel_bytes)
            x = self.stack(
                by_pixel, lambda _: plain.convolved(plain.centred(frames, jitters)), pixels
            )
        else:
            maps = (plain.centred(frames, jitters) / self.divisor).permute(0, 2, 3, 1)
            x = self.stack(
                maps.float().contiguous(),
                lambda maps: plain.convolved(maps.permute(0, 3, 1, 2) * self.divisor),
            )
        for layer in plain.dense:
            x = layer(x)
        return x


class CoreOnKernels(UnrolledCore):
    """The inputs of all steps pass one dense layer, and then one program takes the steps."""

    def __init__(self, core: Core, compute: Compute) -> None:
        super().__init__(core)
        layer, machine = specs.Dense(len(core.bias), "linear"), (compute.kernels, compute.threads)
        self._project = Stack([layer], [core.weight, core.bias], *machine)
        self._recur = Recurrence(core.spec, *machine)

    def states(self, inputs: Tensor, stored: Tensor, continues: Tensor) -> Tensor:
        projected = self._project(inputs.flatten(0, 1).contiguous(), self.core.project)
        by_step = projected.unflatten(0, inputs.shape[:2])
        return self._recur(by_step, self.core.memory_weight, stored, continues)


def _is_covered(layer: Any, compute: Compute) -> bool:
    is_ours = type(layer) in (Dense, Convolution, ResidualStage)  # a user may have replaced it
    return compute.has_kernels and is_ours and covers(layer.spec)


def _stack_of(layers: Sequence[Any], compute: Compute) -> Stack:
    weights = [each for layer in layers for each in layer.parameters()]
    return Stack([layer.spec for layer in layers], weights, compute.kernels, compute.threads)
