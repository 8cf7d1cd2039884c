import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from glueq.agent.compute import Compute
from glueq.agent.networks.network import Network
from glueq.glue.spaces import FRAME_SPACE

from planned import q_network


def build(network_type, **settings):
    return q_network(FRAME_SPACE, 6, network_type=network_type, **settings)


@pytest.mark.parametrize(
    ("network_type", "shapes"),
    [
        ("nips", [(16, 4, 8, 8), (32, 16, 4, 4), (256, 2592), (6, 256)]),
        ("nature", [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (6, 512)]),
        ("linear", [(6, 4 * 84 * 84)]),
    ],
)
def test_the_papers_layers(network_type, shapes):
    assert [layer.weight_shape for layer in build(network_type)[0].layers()] == shapes


def test_the_papers_first_weights():
    nips, nature, linear = (build(name)[1] for name in ("nips", "nature", "linear"))
    assert nips["dense1.weight"].std() == pytest.approx(0.01, rel=0.01)
    assert abs(nature["dense1.weight"]).max() == pytest.approx(math.sqrt(3 / 3136), rel=1e-4)
    assert nips["output.bias"].tolist() == nature["output.bias"].tolist() == [np.float32(0.1)] * 6
    assert list(linear) == ["output.weight"]
    assert not linear["output.weight"].any()


@pytest.mark.parametrize("phi_length", [1, 4, 5])
@pytest.mark.parametrize("network_type", ["nature", "fast", "linear"])
def test_the_tuned_forward_pass_equals_a_plain_one(device, network_type, phi_length):
    tuned = network_type == "fast"
    architecture, weights = build(
        network_type, phi_length=phi_length, dueling=tuned, normalise_observations=tuned
    )
    random = np.random.default_rng(1)
    weights = {
        name: array + random.normal(0, 0.01, array.shape).astype("f4")
        for name, array in weights.items()
    }
    if tuned:
        weights["branch1_input.mean"] = random.uniform(0, 255, (84, 84)).astype("f4")
        weights["branch1_input.deviation"] = np.array(70, "f4")
    batch = random.integers(256, size=(2, phi_length, 84, 84), dtype="u1")

    w = {name: torch.tensor(array, dtype=torch.float64) for name, array in weights.items()}
    x = (torch.tensor(batch).double() - w.get("branch1_input.mean", 0)) / w.get(
        "branch1_input.deviation", 255
    )
    for layer in architecture.layers():
        weight, bias = w[f"{layer.name}.weight"], w.get(f"{layer.name}.bias")
        x = (
            functional.conv2d(x, weight, bias, layer.spec.stride)
            if weight.ndim == 4
            else functional.linear(x.flatten(1), weight, bias)
        )
        if layer.name != "output":
            x = (functional.layer_norm(x, x.shape[1:]) if tuned else x).relu()
    expected = x[:, :1] + x[:, 1:] - x[:, 1:].mean(1, keepdim=True) if tuned else x

    network = Network(architecture, weights, Compute(torch.device(device)))
    q_values = network.predict({"": batch.swapaxes(0, 1).copy()})
    np.testing.assert_allclose(q_values, expected, atol=1e-4 if device == "cpu" else 1e-2)
    np.testing.assert_equal(network.get_weights(), weights)


def test_the_encoder_and_the_head_run_the_layers_that_the_file_names():
    architecture, weights = build("fast", dueling=True, normalise_observations=True)
    before = torch.get_rng_state()
    network = Network(architecture, weights, Compute(torch.device("cpu")))
    assert torch.equal(torch.get_rng_state(), before)
    assert list(network.state_dict()) == list(weights)
    in_stages = [*network.encoder.parameters(), *network.head.parameters()]
    assert list(map(id, in_stages)) == list(map(id, network.parameters()))

    states = [torch.ones(2, 4, 84, 84, dtype=torch.uint8)]
    features = network.encoder(states)
    assert torch.equal(network.head(features)[:, :, 0], network(states))
    network.output = torch.nn.Linear(256, 7)
    value, advantages = network.output(features).split([1, 6], dim=1)
    torch.testing.assert_close(network(states), value + advantages - advantages.mean(1, True))
