"""The kernels' Adam against torch's AdamW in float64."""

import numpy as np
import pytest
import torch

from glueq.agent.kernels.adam import AdamProgram, fits
from glueq.agent.kernels.library import LANES

BETAS, EPSILON, DECAY, RATE = (0.9, 0.999), 1e-5, 0.1, 0.01


def stepper(parameters, kernels, threads=1):
    program = AdamProgram(parameters, BETAS, EPSILON, DECAY, kernels, threads)
    moments = [[torch.zeros_like(each) for each in parameters] for _ in range(2)]

    def step(number, gradients):
        program(torch.tensor(float(number)), torch.tensor(RATE), parameters, gradients, *moments)

    return step, moments


@pytest.mark.parametrize("kernels", LANES)
@pytest.mark.parametrize("seed", range(4))
def test_its_steps_equal_torchs(kernels, seed):
    torch.manual_seed(seed)
    sides = np.random.default_rng(seed).integers(1, 40, size=6).tolist()
    image = torch.randn(sides[2:]).to(memory_format=torch.channels_last)
    ours = [torch.randn(sides[0]), torch.randn(2000, sides[1]).T, image]
    theirs = [each.double() for each in ours]
    groups = [{"params": theirs[:1], "weight_decay": 0}, {"params": theirs[1:]}]
    reference = torch.optim.AdamW(groups, RATE, BETAS, EPSILON, DECAY)
    step, _ = stepper(ours, kernels, threads=2)
    for number in range(1, 8):
        gradients = [torch.randn_like(each) * 0.1**number for each in ours]
        for each, gradient in zip(theirs, gradients, strict=True):
            each.grad = gradient.double()
        step(number, gradients)
        reference.step()
    torch.testing.assert_close([each.double() for each in ours], theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86 only"
)
def test_moments_decay_to_zero_past_the_slow_denormals_and_the_caller_keeps_those():
    step, (means, _) = stepper([torch.ones(5)], "generic")
    means[0].fill_(1.2e-38)
    step(1, [torch.zeros(5)])
    assert not means[0].any()
    assert np.float32(1.2e-38) * np.float32(0.5) > 0


def test_tensors_of_another_layout_are_refused():
    weight = torch.ones(3, 4)
    assert fits(weight.T) and not fits(weight[:, :2]) and not fits(weight.double())
    with pytest.raises(ValueError, match="not laid out"):
        stepper([weight], "generic")[0](1, [torch.ones(4, 3).T])
