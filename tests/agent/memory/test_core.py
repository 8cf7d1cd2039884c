"""The recurrent core against torch's own cells, and against its own single steps."""

import copy

import pytest
import torch

from glueq.agent.compute import Compute
from glueq.agent.kernels.library import LANES
from glueq.agent.networks.accelerated import CoreOnKernels
from glueq.agent.networks.core import Core, UnrolledCore
from glueq.storage import architecture as specs

FEATURES, ACTIONS, UNITS, ROWS, STEPS = 5, 3, 4, 3, 9


def random_case(cell, units=UNITS, rows=ROWS):
    torch.manual_seed(0)
    spec = specs.Core(cell, units)
    core = Core(spec, specs.Layer("core", spec, (FEATURES, ACTIONS))).double()
    for weight in core.parameters():
        torch.nn.init.normal_(weight, std=1.4 / units**0.5)
    features = torch.randn(rows, STEPS, FEATURES, dtype=torch.float64, requires_grad=True)
    contexts = torch.randn(rows, STEPS, spec.memory_size + ACTIONS + 1, dtype=torch.float64)
    return core, features, contexts, torch.rand(rows, STEPS) < 0.7


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_step_is_torchs(cell):
    core, features, contexts, _ = random_case(cell)
    memory, actions, rewards = contexts[:, 0].split([core.spec.memory_size, ACTIONS, 1], dim=1)
    inputs = torch.cat([features[:, 0], actions, rewards.asinh()], dim=1)
    gates = torch.arange(len(core.bias)).view(-1, UNITS)
    order = gates.flatten() if cell == "gru" else gates[[0, 1, 3, 2]].flatten()
    weights = core.weight[order], core.memory_weight[order], core.bias[order], 0 * core.bias
    if cell == "gru":
        expected = torch.gru_cell(inputs, memory, *weights)
    else:
        expected = torch.cat(torch.lstm_cell(inputs, memory.chunk(2, dim=1), *weights), dim=1)
    outputs, found = core(features[:, 0], contexts[:, 0])
    torch.testing.assert_close(found, expected)
    normalised = torch.layer_norm(expected[:, :UNITS], (UNITS,))
    torch.testing.assert_close(outputs, torch.cat([features[:, 0], normalised], dim=1))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("burn_in_steps", [0, 3])
def test_a_sequence_and_its_gradient_are_those_of_single_steps(cell, burn_in_steps):
    core, features, contexts, continues = random_case(cell)
    size, memory, steps = core.spec.memory_size, None, []
    for t in range(STEPS):
        context = contexts[:, t]
        if t:
            memory = memory.detach() if t == burn_in_steps else memory
            memory = memory.where(continues[:, t, None], context[:, :size])
            context = torch.cat([memory, context[:, size:]], dim=1)
        outputs, memory = core(features[:, t], context)
        steps.append(outputs)
    expected, given = torch.stack(steps[burn_in_steps:], dim=1), (features, contexts, continues)
    warm = UnrolledCore(core)(*(x[:, :burn_in_steps] for x in given))[1] if burn_in_steps else None
    found, last = UnrolledCore(core)(*(x[:, burn_in_steps:] for x in given), warm)
    torch.testing.assert_close((found, last), (expected, memory))
    inputs, direction = (features, *core.parameters()), torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, direction) for x in (found, expected))
    )


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("instruction_set", LANES)
@pytest.mark.parametrize(("units", "rows"), [(3, 1), (37, 27)])
def test_the_kernels_give_torchs_sequence_and_gradient(cell, instruction_set, units, rows):
    core, features, contexts, continues = random_case(cell, units, rows)
    memory = torch.randn(rows, core.spec.memory_size, dtype=torch.float64)
    outputs, last = UnrolledCore(core)(features, contexts, continues, memory)
    direction = torch.randn_like(outputs)
    expected = (
        outputs,
        last,
        *torch.autograd.grad(outputs, (features, *core.parameters()), direction),
    )

    def on_kernels(threads):
        own, x = copy.deepcopy(core).float(), features.float()
        compute = Compute(torch.device("cpu"), kernels=instruction_set, threads=threads)
        outputs, last = CoreOnKernels(own, compute)(x, contexts.float(), continues, memory.float())
        return (
            outputs,
            last,
            *torch.autograd.grad(outputs, (x, *own.parameters()), direction.float()),
        )

    for wanted, alone, together in zip(expected, on_kernels(1), on_kernels(2), strict=True):
        assert (alone - wanted).norm() < 1e-4 * wanted.norm()
        assert torch.equal(alone, together)
