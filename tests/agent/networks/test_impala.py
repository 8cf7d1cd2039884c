"""`--network-type impala` and `--network-width`, from training to deployment."""

import os
import runpy

import numpy as np
import pytest
import torch
from torch.nn import functional

import glueq
from glueq.agent.compute import Compute
from glueq.agent.networks.layouts import summarise
from glueq.agent.networks.network import Network
from glueq.common.errors import BadInputError
from glueq.glue.spaces import FRAME_SPACE, Box
from glueq.storage.network_file import read_network

from planned import q_network
from plugin_support import command
from serving_support import serving
from support import CATCH, ROOT, outcome, train_in_process

IMPALA = {"network_type": "impala", "network_width": 2}
SHORT = IMPALA | {"steps_per_epoch": 64, "epochs": 2, "test_length": 0, "threads": 1}
DQN = CATCH | SHORT | {"batch_size": 4, "replay_start_size": 32, "reset_interval": 80}
PPO = SHORT | {"env": CATCH["env"], "agent": "ppo", "num_envs": 4, "rollout_steps": 32}


def test_it_computes_what_the_plain_torch_example_does(device):
    architecture, weights = q_network(FRAME_SPACE, 6, **IMPALA)
    example = runpy.run_path(f"{ROOT}/examples/impala.py")["Impala"]((4, 84, 84), width=2)
    *ours, weight, bias, output_weight, output_bias = map(torch.tensor, weights.values())
    example.load_state_dict(dict(zip(example.state_dict(), ours, strict=True)))
    frames = np.random.default_rng(0).integers(256, size=(2, 4, 84, 84), dtype="u1")
    hidden = functional.linear(example(torch.tensor(frames) / 255), weight, bias)
    expected = functional.layer_norm(hidden, (256,)).relu() @ output_weight.T + output_bias

    compute = Compute(torch.device(device))
    with compute.exact():
        found = Network(architecture, weights, compute).predict({"": frames.swapaxes(0, 1)})
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("network_type", "shape", "summary", "features"),
    [
        ("impala", (84, 84), "residual (48, 96, 96 filters; 256 units)", 96 * 11 * 11),
        ("impala", (21, 32, 3), "residual (48, 96 filters; 256 units)", 96 * 6 * 8),
        ("impala", (8, 5), "residual (48 filters; 256 units)", 48 * 4 * 3),
        ("fast", (84, 84), "convolutional (48, 96, 96 filters; 256 units)", 96 * 7 * 7),
        ("fast", (8, 5), "convolutional (48 filters; 256 units)", 48 * 6 * 3),
    ],
)
def test_the_layers_fit_the_image_and_the_width(network_type, shape, summary, features):
    image = Box(shape, "uint8", (0,), (255,))
    architecture, weights = q_network(image, 2, network_type=network_type, network_width=3)
    assert (summarise(architecture), weights["dense1.weight"].shape[1]) == (summary, features)
    network = Network(architecture, weights, Compute(torch.device("cpu")))
    assert network.predict({"": np.ones((4, 1, *shape), "u1")}).shape == (1, 2)


@pytest.mark.parametrize("settings", [DQN, PPO], ids=["dqn", "ppo"])
def test_a_run_trains_every_weight_and_resumes_exactly(settings):
    whole, halted = (train_in_process(**settings | {"epochs": epochs}) for epochs in (2, 1))
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)
    first, last = (read_network(whole.path / f"network_file_{n}.pkl").weights for n in (1, 2))
    stage = [name for name in last if name.startswith("branch1_stage1.")]
    assert len(stage) == 10 and not any(np.array_equal(first[n], last[n]) for n in stage)


def test_a_stage_is_transferred_and_frozen_whole():
    donor = train_in_process(**DQN | {"epochs": 1}, seed=1).path
    taking = DQN | {"transfer_from": donor, "transfer_layers": 1}
    given = read_network(donor).weights
    kept = read_network(train_in_process(**taking, freeze_transferred=True).path).weights
    same = {name for name in kept if np.array_equal(kept[name], given[name])}
    assert same >= {name for name in kept if "_stage1." in name} and "dense1.weight" not in same

    for change, message in (
        ({"network_width": 1}, "residual stage.*--network-width 2 would match"),
        ({"network_type": "fast"}, "a convolution.*--network-type impala would match"),
        ({"rotate_kernels": 1}, "--rotate-kernels.*is a residual stage"),
    ):
        with pytest.raises(BadInputError, match=message):
            train_in_process(**taking | change)
    with pytest.raises(BadInputError, match="--network-width 1 conflicts with the network file"):
        train_in_process(nn_file=donor, network_width=1)


def test_the_module_the_server_and_onnx_agree_with_the_file():
    run = train_in_process(**DQN | {"epochs": 1, "phi_length": 1}).path
    space = read_network(run).task.observations
    batch = np.random.default_rng(0).integers(2, size=(5, *space.shape)).astype(space.dtype)
    batch *= int(space.high[0])
    expected = glueq.load_network(run).q_values(batch)
    assert np.ptp(expected, axis=0).min() > 1e-3
    np.testing.assert_allclose(glueq.load_module(run)(batch).detach(), expected, atol=1e-4)
    with serving(run) as served, glueq.PolicyClient(served.address) as client:
        assert [client.act(each) for each in batch] == expected.argmax(axis=1).tolist()

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    assert command("export", run, "--out=impala.onnx").status == 0
    (values,) = onnxruntime.InferenceSession("impala.onnx").run(None, {"observation": batch})
    np.testing.assert_allclose(values, expected, atol=1e-4)
