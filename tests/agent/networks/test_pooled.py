"""`--network-type pooled`: what its first layer reads, and how it fits other images."""

import os

import numpy as np
import pytest
import torch

import glueq
from glueq.agent.compute import Compute
from glueq.agent.networks.layouts import summarise
from glueq.agent.networks.network import Network
from glueq.glue.spaces import FRAME_SPACE, Box

from planned import q_network
from plugin_support import command
from support import TINY_ATARI, outcome, train_in_process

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


def test_the_kernels_the_module_and_onnx_agree_on_real_screens():
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    env = glueq.make_env("breakout")
    env.reset(seed=0)
    batch = np.array([env.step(1 + step % 3)[0] for step in range(12)]).reshape(3, 4, 84, 84)
    expected = glueq.load_network("breakout").q_values(batch)
    assert np.ptp(expected, axis=0).min() > 1e-3
    np.testing.assert_allclose(glueq.load_module("breakout")(batch).detach(), expected, atol=1e-4)
    assert command("export", "breakout", "--out=a.onnx").status == 0
    (values,) = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": batch})
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_a_run_resumes_exactly():
    settings = TINY_ATARI | {"network_type": "pooled", "test_length": 0, "threads": 1}
    whole, halted = (train_in_process(**settings | {"epochs": epochs}) for epochs in (2, 1))
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)
