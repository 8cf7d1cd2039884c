"""A module that runs some of a network's layers on the kernels, with torch's autograd around it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glueq.agent.kernels.library import load_library
from glueq.agent.kernels.passes import Form, Passes, Spec, plan_passes
from glueq.agent.kernels.running import run

_MOST_FORMS = 64


class Pixels(NamedTuple):
    """What turns frames of bytes into a network's input: (frames − mean) / divisor, jittered."""

    mean: Tensor
    divisor: Tensor
    jitters: Tensor | None


class Stack:
    """It keeps nothing between calls, so the weights may change freely.

    `weights` are those of all the layers, in order.
    """

    def __init__(
        self, specs: Sequence[Spec], weights: Sequence[Tensor], instruction_set: str, threads: int
    ) -> None:
        self.weights, self.threads = tuple(weights), threads
        self._fixed = instruction_set, tuple(specs)
        load_library(instruction_set)  # so that any compiling is done before the run begins
        self._passes: dict[object, Passes] = {}

    def __call__(
        self, x: Tensor, on_torch: Callable[[Tensor], Tensor], pixels: Pixels | None = None
    ) -> Tensor:
        """Return [B, F] for an input that `passes.Form` describes.

        `on_torch` is the same function. It serves for second derivatives and for `torch.func`.
        """
        if not x.numel() or torch._C._are_functorch_transforms_active():
            return on_torch(x)
        rest = () if pixels is None else tuple(each for each in pixels if each is not None)
        needed = (x.requires_grad, *[each.requires_grad for each in self.weights])
        if torch.is_grad_enabled() and any(needed):
            passes = self._passes_for(x, len(rest), needed)
            return _Through.apply(self, passes, on_torch, rest, x, *self.weights)
        return _forward(self, self._passes_for(x, len(rest), ()), x, rest)[0]

    def _passes_for(self, x: Tensor, extras: int, needed: tuple[bool, ...]) -> Passes:
        key = x.shape, extras, needed, *map(Tensor.stride, (x, *self.weights))
        if key not in self._passes:
            if len(self._passes) > _MOST_FORMS:
                self._passes.clear()
            layout, *weights = ((tuple(each.shape), each.stride()) for each in (x, *self.weights))
            form = Form(*self._fixed, tuple(weights), layout, extras > 0, extras > 2, needed)
            self._passes[key] = plan_passes(form)
        return self._passes[key]


def _forward(
    stack: Stack, passes: Passes, x: Tensor, rest: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    output = torch.empty(passes.output_shape, dtype=torch.float32)
    kept = torch.empty(passes.kept_bytes, dtype=torch.uint8)
    run(passes.forward, stack.threads, kept, (x, output, *stack.weights, *rest))
    return output, kept


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stack: Stack,
        passes: Passes,
        on_torch: Callable[[Tensor], Tensor],
        rest: Sequence[Tensor],
        x: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        output, kept = _forward(stack, passes, x, rest)
        ctx.own = stack, passes, on_torch
        # Autograd then refuses a backward pass if any of these has changed meanwhile.
        ctx.save_for_backward(kept, x, output, *weights, *rest)
        return output

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (stack, passes, on_torch), (kept, *arguments) = ctx.own, ctx.saved_tensors
        inputs, needed = (arguments[0], *stack.weights), ctx.needs_input_grad[4:]
        wanted = [each for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
        if torch.is_grad_enabled():
            found = torch.autograd.grad(on_torch(inputs[0]), wanted, of_outputs, create_graph=True)
        else:
            found = tuple(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in wanted)
            written = of_outputs[0].contiguous(), *found
            run(passes.backward, stack.threads, kept, (*arguments, *written))
        gradients = iter(found)
        return None, None, None, None, *(next(gradients) if each else None for each in needed)
