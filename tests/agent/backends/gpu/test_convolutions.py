"""On a GPU, the first convolution reads squares of pixels as channels."""

import msgspec
import numpy as np
import pytest
import torch

from glueq.agent.compute import Compute
from glueq.agent.config import NetworkSettings
from glueq.agent.networks.initialization import initial_weights
from glueq.agent.networks.layouts import plan_architecture
from glueq.agent.networks.network import Network
from glueq.glue.spaces import FRAME_SPACE
from glueq.storage.architecture import Convolution


@pytest.mark.parametrize("frame_shape", [(84, 84), (47, 42, 3)])
@pytest.mark.parametrize(("size", "stride"), [(8, 4), (6, 2), (5, 3), (3, 1), (4, 4)])
def test_its_values_and_gradients_are_the_cpus(gpu, frame_shape, size, stride):
    settings, random = NetworkSettings(network_type="nips"), np.random.default_rng(0)
    architecture = plan_architecture(FRAME_SPACE, 3, settings)
    changes = {"frame_shape": frame_shape, "convolutions": (Convolution(2, size, stride),)}
    branch = msgspec.structs.replace(architecture.branches[0], **changes)
    architecture = msgspec.structs.replace(architecture, branches=(branch,))
    weights = initial_weights(architecture, settings, random)
    stacks, found = {"": random.integers(256, size=(4, 2, *frame_shape), dtype="u1")}, []
    for device in ("cpu", "cuda:0"):
        compute = Compute(torch.device(device))
        with compute.exact():
            network = Network(architecture, weights, compute)
            q_values = network(network.inputs(stacks))
            (gradient,) = torch.autograd.grad(q_values.sum(), next(network.parameters()))
        found.append([each.detach().cpu().numpy() for each in (q_values, gradient)])
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4 * abs(on_cpu).max())
