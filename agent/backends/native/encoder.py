"""An image encoder and a wide output layer on the native kernels, as autograd functions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glueq.agent.compute import Compute
from glueq.storage.architecture import Convolution, Layer


class NativeEncoder:
    """Some `covered_layers`. It keeps nothing between calls, so the weights may change freely."""

    def __init__(
        self, layers: Sequence[Layer], tensors: Mapping[str, Tensor], compute: Compute
    ) -> None:
        self._compute = compute
        self._convolutions = [each.spec for each in layers if isinstance(each.spec, Convolution)]
        self._dense = [each.spec for each in layers[len(self._convolutions) :]]
        self._parameters = [
            tensors[f"{layer.name}.{part}"] for layer in layers for part in ("weight", "bias")
        ]

    def __call__(
        self, frames: Tensor, mean: Tensor | None, divisor: float, jitters: Tensor | None = None
    ) -> Tensor:
        """Bytes [B, history, *frame] -> the features [B, F] of (frames − mean) / divisor."""
        if torch.is_grad_enabled() and any(each.requires_grad for each in self._parameters):
            return _Encode.apply(self, frames, mean, divisor, jitters, *self._parameters)
        return torch.from_numpy(self.passes(frames, mean, divisor, jitters, False)[-1].output)

    def passes(
        self,
        frames: Tensor,
        mean: Tensor | None,
        divisor: float,
        jitters: Tensor | None,
        for_backward: bool,
    ) -> list[Any]:
        """Run the layers: the convolutions' pass, then each dense layer's."""
        kernels = self._compute.native_kernels()
        arrays = [each.numpy() for each in self._parameters]
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        convolutions = [
            (weight.transpose(0, 2, 3, 1), bias, layer.stride, layer.layer_norm)
            for layer, (weight, bias) in zip(self._convolutions, pairs, strict=False)
        ]
        screens = frames.numpy()
        if not screens[0, 0].flags.c_contiguous:  # as after a user's own flip or crop
            screens = np.ascontiguousarray(screens)
        frame_shape = (*screens.shape[2:4], math.prod(screens.shape[4:]))
        passes: list[Any] = [
            kernels.convolve(
                screens.reshape(*screens.shape[:2], *frame_shape),
                None if mean is None else mean.numpy().reshape(frame_shape),
                divisor,
                convolutions,
                for_backward,
                None if jitters is None else jitters.numpy(),
            )
        ]
        for layer, (weight, bias) in zip(self._dense, pairs, strict=True):
            passes.append(kernels.dense(passes[-1].output, weight, bias, layer.layer_norm))
        return passes


class NativeOutput(nn.Module):
    """The kernels in place of a plain output layer, from [B, F] and in fp32."""

    def __init__(self, layer: nn.Module, compute: Compute) -> None:
        super().__init__()
        self.layer, self.compute = layer, compute

    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        return _Output.apply(features.contiguous(), layer.weight, layer.bias, self.compute)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, compute: Compute
    ) -> Tensor:
        arrays = features.numpy(), weight.numpy(), bias.numpy()
        ctx.dense = compute.native_kernels().dense(*arrays, layer_norm=False, is_output=True)
        ctx.save_for_backward(features, weight)
        return torch.from_numpy(ctx.dense.output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        assert ctx.saved_tensors  # reading them makes autograd refuse any that has changed
        arrays = ctx.dense.backward(gradients[0].contiguous().numpy(), to_input=True)
        return *map(torch.from_numpy, arrays), None


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        encoder: NativeEncoder,
        frames: Tensor,
        mean: Tensor | None,
        divisor: float,
        jitters: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.passes = encoder.passes(frames, mean, divisor, jitters, for_backward=True)
        # The passes read these again. Autograd then refuses any that has changed meanwhile.
        ctx.save_for_backward(frames, mean, *parameters)
        return torch.from_numpy(ctx.passes[-1].output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        is_trained = [each.requires_grad for each in ctx.saved_tensors[2:]]
        lowest, layer = is_trained.index(True) // 2, len(is_trained) // 2
        convolutions, *dense = ctx.passes
        gradient = gradients[0].contiguous().numpy()
        arrays: list[np.ndarray] = []
        while dense and layer > lowest:
            layer -= 1
            gradient, *own = dense.pop().backward(gradient, to_input=layer > lowest)
            arrays = own + arrays
        if layer > lowest:
            arrays = convolutions.backward(gradient, lowest) + arrays
        as_stored = (each.transpose(0, 3, 1, 2) if each.ndim == 4 else each for each in arrays)
        return *[None] * (5 + 2 * lowest), *map(torch.from_numpy, as_stored)
