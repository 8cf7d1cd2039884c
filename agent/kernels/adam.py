"""Adam's step for all of an optimizer's tensors, as one program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glueq.agent.kernels.library import load_library
from glueq.agent.kernels.plan import Plan
from glueq.agent.kernels.running import run

_TASK_WEIGHTS = 2**15
_WORK_PER_WEIGHT = 8  # in multiplications of a matrix product that take as long


class AdamProgram:
    """Each parameter `fits`, and its other three tensors have its layout. Only matrices decay."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        betas: tuple[float, float],
        epsilon: float,
        weight_decay: float,
        instruction_set: str,
        threads: int,
    ) -> None:
        plan, self._threads = Plan(load_library(instruction_set)), threads
        self._layouts = [_layout(each) for each in parameters]
        numbers = plan.argument((1,)), plan.argument((1,))
        groups = [[plan.argument((each.numel(),)) for each in parameters] for _ in range(4)]
        with plan.stage():
            for parameter, *views in zip(parameters, *groups, strict=True):
                decay = weight_decay * (parameter.ndim > 1)
                settings = plan.floats(1 - betas[0], 1 - betas[1], epsilon, decay)
                for first in range(0, parameter.numel(), _TASK_WEIGHTS):
                    parts = [each[first : first + _TASK_WEIGHTS] for each in views]
                    with plan.task():
                        plan.emit("adam", *parts, len(parts[0]), settings, *numbers)
                    plan.multiplications += _WORK_PER_WEIGHT * len(parts[0])
        self._program = plan.finish()

    def __call__(
        self,
        steps: Tensor,
        learning_rate: Tensor,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        means: Sequence[Tensor],
        mean_squares: Sequence[Tensor],
    ) -> None:
        for group in (parameters, gradients):
            if [_layout(each) for each in group] != self._layouts:
                raise ValueError("Adam's tensors are not laid out as its parameters were")
        arguments = steps, learning_rate, *parameters, *gradients, *means, *mean_squares
        run(self._program, self._threads, None, arguments)


def fits(parameter: Tensor) -> bool:
    """Whether the kernel can step a tensor: it holds floats with no gaps, in any order of axes."""
    order = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    is_dense = parameter.permute(order).is_contiguous()
    return parameter.dtype == torch.float32 and is_dense and parameter.numel() > 0


def _layout(tensor: Tensor) -> object:
    strides = [s for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    return tensor.dtype, tensor.shape, strides
