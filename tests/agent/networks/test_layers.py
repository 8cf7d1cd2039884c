"""Listed, noisy and RAM networks, and the action as an input, against plain NumPy."""

import math

import numpy as np
import pytest
import torch

from glueq.agent.compute import Compute
from glueq.agent.networks.network import Network
from glueq.glue.spaces import FRAME_SPACE, Box, Dict

from planned import q_network

RAM = Box((128,), "uint8", (0,), (255,))
BOTH = Dict({"screen": FRAME_SPACE, "ram": RAM})
STATES = np.float32([[1, -2], [0.5, 3]])
NIPS = [(16, 4, 8, 8), (32, 16, 4, 4), (256, 2592)]


def build(space=None, **settings):
    settings = {"network_type": "dense", "phi_length": 1} | settings
    architecture, weights = q_network(space or Box((2,), "float32"), 3, **settings)
    return Network(architecture, weights, Compute(torch.device("cpu"))), weights


def affine(weights, layer, x):
    return x @ weights[f"{layer}.weight"].T + weights.get(f"{layer}.bias", 0)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("identity", lambda x: x),
        ("relu", lambda x: np.maximum(x, 0)),
        ("leaky-relu", lambda x: np.maximum(x, 0.01 * x)),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("tanh", np.tanh),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("softmax", lambda x: np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)),
    ],
)
def test_each_activation(activation, function):
    network, weights = build(layer=[f"6 {activation}"])
    expected = affine(weights, "output", function(affine(weights, "dense1", STATES)))
    np.testing.assert_allclose(network.predict({"": STATES[None]}), expected, atol=1e-6)


def test_a_listed_layers_first_weights():
    rules = "0.3 bias=0.2", "he bias=none", "lecun", "glorot"
    _, weights = build(layer=["100", *(f"{n * 100} weights={r}" for n, r in enumerate(rules, 1))])
    deviations = [weights[f"dense{number}.weight"].std() for number in range(2, 6)]
    np.testing.assert_allclose(deviations, np.sqrt([0.09, 2 / 100, 1 / 200, 2 / 700]), rtol=0.02)
    assert set(weights["dense2.bias"]) == {np.float32(0.2)} and "dense3.bias" not in weights


def test_with_the_action_as_an_input_each_is_valued_by_one_output():
    network, weights = build(layer=["6 tanh"], action_input=True)
    assert weights["output.weight"].shape == (1, 6)
    for action, found in enumerate(network.predict({"": STATES[None]}).T):
        joined = np.hstack([STATES, np.eye(3)[[action] * 2]])
        expected = affine(weights, "output", np.tanh(affine(weights, "dense1", joined)))
        np.testing.assert_allclose(found, expected[:, 0], atol=1e-6)


def test_a_noisy_layer_adds_factorised_noise_and_without_it_is_its_mean():
    network, weights = build(layer=["4 identity"], noisy=0.5)
    assert (
        set(weights["output.weight_noise"].ravel()) == set(weights["output.bias_noise"]) == {0.25}
    )
    noise, noisy, mean = network.draw_noise(np.random.default_rng(1)), STATES, STATES
    random = np.random.default_rng(1)
    for layer, outputs in (("dense1", 4), ("output", 3)):
        normal = random.standard_normal(outputs + noisy.shape[1], np.float32)
        of_outputs, of_inputs = np.split(np.sign(normal) * np.sqrt(abs(normal)), [outputs])
        shift = weights[f"{layer}.weight_noise"] * np.outer(of_outputs, of_inputs)
        bias_shift = weights[f"{layer}.bias_noise"] * of_outputs
        noisy = affine(weights, layer, noisy) + noisy @ shift.T + bias_shift
        mean = affine(weights, layer, mean)
    np.testing.assert_allclose(network.predict({"": STATES[None]}, noise), noisy, atol=1e-6)
    np.testing.assert_allclose(network.predict({"": STATES[None]}), mean, atol=1e-6)


@pytest.mark.parametrize(
    ("network_type", "shapes"),
    [
        ("just_ram", [(128, 128)] * 2 + [(3, 128)]),
        ("big_ram", [(128, 128)] * 4 + [(3, 128)]),
        ("ram_dropout", [(128, 128)] * 2 + [(3, 128)]),
        ("mixed_ram", [*NIPS, (3, 256 + 128)]),
        ("big_mixed_ram", [*NIPS, (128, 128), (128, 128), (256, 256 + 128), (3, 256)]),
    ],
)
def test_the_ram_networks_shapes_and_first_weights(network_type, shapes):
    is_mixed = "mixed" in network_type
    network, weights = build(BOTH if is_mixed else RAM, network_type=network_type, phi_length=4)
    layers = network.architecture.layers()
    assert [layer.weight_shape for layer in layers] == shapes
    for layer in layers:
        assert set(weights[f"{layer.name}.bias"]) == {np.float32(0.1)}
        deviation = 0.01 if is_mixed else math.sqrt(1 / 128)
        assert weights[f"{layer.name}.weight"].std() == pytest.approx(deviation, rel=0.1)


def test_ram_is_divided_by_256_and_dropped_out_only_in_training():
    network, weights = build(RAM, network_type="ram_dropout")
    random = np.random.default_rng(0)
    ram = random.integers(256, size=(20, 128)).astype("f4")
    assert network.draw_noise(random) == {}
    noise, x = network.draw_dropout(random, 20), ram / 256
    for layer in ("dense1", "dense2", "output"):
        kept = noise[f"{layer}.kept"]
        assert set(kept.ravel()) == {0, 2} and kept.mean() == pytest.approx(1, abs=0.06)
        x = affine(weights, layer, np.maximum(x, 0) * kept)
    np.testing.assert_allclose(network.predict({"": ram[None]}, noise), x, atol=1e-5)
