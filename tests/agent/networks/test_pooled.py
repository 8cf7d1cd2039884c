"""`--network-type pooled`: what its first layer reads, and how it fits other images."""

import numpy as np
import pytest
import torch

from glueq.agent.compute import Compute
from glueq.agent.networks.layouts import summarise
from glueq.agent.networks.network import Network
from glueq.glue.spaces import FRAME_SPACE, Box

from planned import q_network

CPU = Compute(torch.device("cpu"))


def first_layers_input(frames):
    architecture, weights = q_network(FRAME_SPACE, 2, network_type="pooled")
    network, seen = Network(architecture, weights, CPU), []
    network.branch1_conv1.register_forward_pre_hook(lambda _, given: seen.append(given))
    network([torch.from_numpy(frames)[None]])
    ((x, divisor),) = seen
    return (x[0] / divisor).numpy()


def test_the_first_layer_reads_what_the_file_format_says():
    frames = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype="u1")
    scaled = frames / 255
    changes = scaled[:-1] - scaled[1:]
    expected = [*(3 * changes / (abs(changes) + 0.5)), scaled[-1] / 2]
    np.testing.assert_allclose(first_layers_input(frames), expected, atol=1e-6)


def test_a_moving_sprite_is_all_that_the_differences_show_of_any_scenery():
    frames = np.random.default_rng(0).integers(200, size=(1, 84, 84), dtype="u1").repeat(4, 0)
    for age in range(4):
        frames[age, 40, 10 + age] += 20
    ages, rows, columns = first_layers_input(frames)[:3].nonzero()
    assert (ages.tolist(), set(rows)) == ([0, 0, 1, 1, 2, 2], {40})
    assert columns.tolist() == [10, 11, 11, 12, 12, 13]


@pytest.mark.parametrize(
    ("shape", "filters", "features"),
    [
        ((84, 84), "16, 32, 64", 64 * 4 * 4),
        ((36, 45, 3), "16, 32, 64", 64 * 4 * 5),
        ((61, 70), "16, 32, 64", 64 * 3 * 4),
        ((10, 10, 4), "16", 16 * 8 * 8),
    ],
)
def test_the_layers_fit_the_image_and_read_its_last_pixel(shape, filters, features):
    architecture, weights = q_network(Box(shape, "uint8", (0,), (255,)), 2, network_type="pooled")
    assert summarise(architecture) == f"convolutional ({filters} filters; 256 units)"
    assert weights["dense1.weight"].shape[1] == features
    frames = np.zeros((4, 2, *architecture.branches[0].frame_shape), "u1")
    frames[-1, 1, -1, -1] = 255
    dark, lit = Network(architecture, weights, CPU).predict({"": frames})
    assert not np.allclose(dark, lit)
