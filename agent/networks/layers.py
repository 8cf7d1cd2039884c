"""The modules that hold weights: one class for each spec in `storage/architecture.py`.

A layer includes its activation, so a forward hook on it sees what the next layer reads.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from glueq.agent.networks.core import Core
from glueq.storage import architecture as specs

Noise: TypeAlias = Mapping[str, Tensor]
"""The results of `Network.draw_noise` and `Network.draw_dropout`, on the network's device."""


def _identity(x: Tensor) -> Tensor:
    return x


_ACTIVATIONS: dict[specs.Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "linear": _identity,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softmax": functools.partial(torch.softmax, dim=-1),
}


class Composite(nn.Module):
    """A module that is made of others, which it also keeps as plain attributes.

    torch takes a microsecond to find a child, and a small network's pass would feel that.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            vars(self)[name] = tuple(value) if isinstance(value, nn.ModuleList) else value


class Dense(nn.Module):
    """A dense layer with its activation. `noise` may hold its dropout mask and factorised noise."""

    weight: Tensor
    bias: Tensor | None
    weight_noise: Tensor
    bias_noise: Tensor | None

    def __init__(self, spec: specs.Dense, layer: specs.Layer) -> None:
        super().__init__()
        self.spec, self.name, self.activation = spec, layer.name, _ACTIVATIONS[spec.activation]
        shapes = layer.weight_shapes()
        for name in ("weight", "bias", "weight_noise", "bias_noise"):
            parameter = nn.Parameter(torch.empty(shapes[name])) if name in shapes else None
            self.register_parameter(name, parameter)

    def forward(self, x: Tensor, noise: Noise | None = None) -> Tensor:
        if noise and (kept := noise.get(f"{self.name}.kept")) is not None:
            x = x * kept
        y = functional.linear(x, self.weight, self.bias)
        if noise and (factors := noise.get(f"{self.name}.noise")) is not None:
            of_outputs, of_inputs = factors.split(list(self.weight.shape))
            scaled = functional.linear(x * of_inputs, self.weight_noise, self.bias_noise)
            y = y + scaled * of_outputs
        if self.spec.layer_norm:
            y = torch.layer_norm(y, (self.spec.units,))
        return self.activation(y)

    def extra_repr(self) -> str:
        return _settings_of(self.spec)


class Convolution(nn.Module):
    """A convolution and a ReLU on [B, channels, rows, columns], with channels last in memory."""

    def __init__(self, spec: specs.Convolution, layer: specs.Layer) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(layer.weight_shape))
        self.bias = nn.Parameter(torch.empty(spec.filters))

    def forward(self, x: Tensor, divisor: Tensor | float | None = None) -> Tensor:
        """Apply the layer.

        A first layer divides its weights by `divisor`, which is cheaper than dividing the images.
        """
        weight: Tensor = self.weight
        stride = self.spec.stride
        if divisor is not None:
            weight = weight / divisor
            if x.is_cuda and self.spec.kernel % stride == 0 and not self.spec.padding:
                # This computes the same sums. cuDNN is far slower on as few channels as images
                # have.
                x, weight, stride = _space_to_depth(x, stride), _space_to_depth(weight, stride), 1
        x = functional.conv2d(x, weight, self.bias, stride, self.spec.padding)
        x = (_pooled(x) if self.spec.pools else x).permute(0, 2, 3, 1)
        if self.spec.layer_norm:
            x = torch.layer_norm(x, x.shape[1:])
        return x.relu().permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return _settings_of(self.spec)


class ResidualStage(nn.Module):
    """A stage of Impala's encoder (Espeholt et al. 2018). It halves the rows and the columns."""

    def __init__(self, spec: specs.ResidualStage, layer: specs.Layer) -> None:
        super().__init__()
        self.spec = spec
        self.conv1 = nn.Conv2d(layer.input_shape[0], spec.filters, 3, padding=1)
        self.conv2, self.conv3, self.conv4, self.conv5 = (
            nn.Conv2d(spec.filters, spec.filters, 3, padding=1) for _ in range(4)
        )
        self.activation = _ACTIVATIONS[spec.activation]

    def forward(self, x: Tensor) -> Tensor:
        x = _pooled(self.conv1(x))
        x = x + self.conv3(self.conv2(x.relu()).relu())
        x = x + self.conv5(self.conv4(x.relu()).relu())
        return self.activation(x)


_MODULES: dict[type, Callable[[Any, specs.Layer], nn.Module]] = {
    specs.Dense: Dense,
    specs.Convolution: Convolution,
    specs.ResidualStage: ResidualStage,
    specs.Core: Core,
}


def build_layer(layer: specs.Layer) -> nn.Module:
    """Return the layer's module on the CPU. Its weights are still to be set."""
    module: Any = _MODULES[type(layer.spec)](layer.spec, layer)
    return module.to(memory_format=torch.channels_last)


def _pooled(x: Tensor) -> Tensor:
    return functional.max_pool2d(x, 3, stride=2, padding=1)


def _settings_of(spec: msgspec.Struct) -> str:
    return ", ".join(f"{name}={value}" for name, value in msgspec.structs.asdict(spec).items())


def _space_to_depth(x: Tensor, side: int) -> Tensor:
    """[N, C, H, W] -> [N, side² C, H // side, W // side]: each whole square becomes a pixel."""
    rows, columns = x.shape[2] // side, x.shape[3] // side
    pixels = x.permute(0, 2, 3, 1)[:, : rows * side, : columns * side]
    squares = pixels.unflatten(2, (columns, side)).unflatten(1, (rows, side))
    return squares.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)
