"""A recurrent cell's pass over whole sequences, as one program each way."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from glueq.agent.kernels import operations
from glueq.agent.kernels.library import load_library
from glueq.agent.kernels.passes import Passes
from glueq.agent.kernels.plan import KEPT_SLOT, Plan, spaced
from glueq.agent.kernels.running import run
from glueq.agent.kernels.views import View
from glueq.storage.architecture import Core

_TASK_SEQUENCES = 12
_TASK_GATES = 96  # rows of the weights' gradient


class Recurrence:
    """It does what `networks.cells.unroll` does."""

    def __init__(self, spec: Core, instruction_set: str, threads: int) -> None:
        self.spec, self.instruction_set, self.threads = spec, instruction_set, threads

    def __call__(self, inputs: Tensor, weight: Tensor, stored: Tensor, continues: Tensor) -> Tensor:
        steps, sequences, gates = inputs.shape
        shapes = (gates, self.spec.units), (steps, sequences, self.spec.memory_size)
        if (weight.shape, stored.shape, continues.shape[:2]) != (*shapes, (steps, sequences)):
            raise ValueError("a recurrent core's tensors do not fit its size")
        passes = _plan_passes(self.spec, self.instruction_set, steps, sequences, gates)
        given = (each.float().contiguous() for each in (inputs, weight, stored, continues))
        return _Through.apply(passes, self.threads, *given)


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, threads: int, *given: Tensor) -> Tensor:
        states = torch.empty(passes.output_shape, dtype=torch.float32)
        kept = torch.empty(passes.kept_bytes, dtype=torch.uint8)
        run(passes.forward, threads, kept, (*given, states))
        ctx.own = passes, threads
        ctx.save_for_backward(kept, *given)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *of_states: Tensor) -> tuple[Tensor | None, ...]:
        (passes, threads), (kept, *given) = ctx.own, ctx.saved_tensors
        found = torch.empty_like(given[0]), torch.empty_like(given[1])
        run(passes.backward, threads, kept, (*given, of_states[0].contiguous(), *found))
        return None, None, *found, None, None


@functools.lru_cache(64)
def _plan_passes(spec: Core, instruction_set: str, steps: int, count: int, size: int) -> Passes:
    """For `count` sequences, and gates of that `size` in all.

    Both programs take the inputs, the weights, the stored states and the flags. The forward one
    then takes the states, and the backward one their gradient, the inputs' and the weights'.
    """
    plan, units = Plan(load_library(instruction_set)), spec.units
    inputs, weight = plan.argument((steps, count, size)), plan.argument((size, units))
    stored, flags = plan.argument((steps, count, spec.memory_size)), plan.argument((steps, count))
    states = of_states = plan.argument(stored.shape)
    of_inputs, of_weight = plan.argument(inputs.shape), plan.argument(weight.shape)
    olds, gates = plan.kept(*stored.shape), plan.kept(steps, count, size + units)

    def choose_rows(to: View, flags: View, chosen: View, other: View) -> None:
        plan.emit("choose_rows", to, flags, chosen, other, *to.shape)

    by_unit = spaced(plan.shared, units, size)
    with plan.alone():
        operations.transpose(plan, by_unit, weight)
    for rows in _tasks(plan, count, _TASK_SEQUENCES):
        for t in range(steps):
            old, own = olds[t, rows], gates[t, rows]
            before = states[t - 1] if t else stored[t]
            choose_rows(old, flags[t, rows], before[rows], stored[t, rows])
            operations.matrix_product(plan, own[:, :size], old[:, :units], by_unit)
            plan.emit(
                f"{spec.cell}_step", states[t, rows], own, inputs[t, rows], old, len(old), units
            )
    forward = plan.finish()

    of_products = plan.shared(*inputs.shape)
    for rows in _tasks(plan, count, _TASK_SEQUENCES):
        later, nothing = (plan.scratch(*olds[0, rows].shape) for _ in range(2))
        operations.clear(plan, later)
        operations.clear(plan, nothing)
        for t in reversed(range(steps)):
            written = of_inputs[t, rows], of_products[t, rows], later
            read = of_states[t, rows], gates[t, rows], olds[t, rows]
            plan.emit(f"{spec.cell}_gradient", *written, *read, len(later), units)
            c, a, b = (x.repeated(1) for x in (later[:, :units], of_products[t, rows], weight))
            operations.product(plan, c, a, b, adds=True)
            choose_rows(later, flags[t, rows], later, nothing)
    by_gate, outputs = of_products.merge(0, 2).T, olds.merge(0, 2)[:, :units]
    for rows in _tasks(plan, size, _TASK_GATES):
        operations.blocked_product(plan, of_weight[rows], by_gate[rows], outputs, is_sparse=False)
    return Passes(forward, plan.finish(), states.shape, plan.most[KEPT_SLOT])


def _tasks(plan: Plan, rows: int, task_rows: int) -> Iterator[slice]:
    """Begin a stage, with a task for each few of so many rows."""
    with plan.stage():
        for first in range(0, rows, task_rows):
            with plan.task():
                yield slice(first, first + task_rows)
