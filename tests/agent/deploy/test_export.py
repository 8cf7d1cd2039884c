"""In onnxruntime, an exported file gives what glueq's Python API gives."""

import json
import os
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings, strategies

import glueq
from glueq.agent.config import NetworkSettings
from glueq.agent.deploy.onnx_graphs import to_frames
from glueq.agent.networks.layouts import plan_architecture
from glueq.agent.networks.preprocessing import Preprocessor
from glueq.glue.messages import Task
from glueq.glue.spaces import Box, Discrete, leaves, split
from glueq.storage.architecture import Architecture
from glueq.storage.migrations import architecture_of
from glueq.storage.network_file import read_network, write_network

from plugin_support import command, refusal, train, write
from serving_support import MODULE, environment_of, old_file, trained
from support import ROOT, flags
from user_environments import spec

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnxruntime = pytest.importorskip("onnxruntime")


def exported(network, *arguments):
    ended = command("export", network, "--out=out/network.onnx", *arguments)
    assert ended.status == 0, ended.err
    return onnxruntime.InferenceSession("out/network.onnx")


def batched(values):
    """A list of observations as one observation of arrays."""
    if isinstance(values[0], dict):
        return {key: batched([each[key] for each in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map(batched, zip(*values, strict=True)))
    return np.array(values)


def inputs_of(network, batch):
    parts = split(read_network(network).task.observations, batch, "batch")
    return {f"observation/{name}".rstrip("/"): part for name, part in parts.items()}


@pytest.mark.parametrize("kind", ["masked", "parts", "module", "table"])
def test_q_values_agree_at_any_batch_size(kind):
    stored = read_network(trained(kind))
    if kind == "table":  # most of it is still blank
        stored.weights["table"] = np.random.default_rng(0).random(stored.weights["table"].shape)
    else:
        stored.reward_scale = 7.0
    write_network(Path("scaled.pkl"), stored)
    module, history = MODULE if kind == "module" else "", stored.architecture.history_frames
    session = exported("scaled.pkl", f"--network-module={module}")
    own = glueq.load_network("scaled.pkl", network_module=module)
    space = environment_of(kind).observation_space
    space.seed(0)
    for rows in (1, 50):
        stacks = [batched([space.sample() for _ in range(history)]) for _ in range(rows)]
        batch = batched(stacks if history > 1 else [space.sample() for _ in range(rows)])
        (values,) = session.run(["q_values"], inputs_of("scaled.pkl", batch))
        np.testing.assert_allclose(values, own.q_values(batch), rtol=0, atol=1e-4)
    assert values.std(axis=0).min() > 1e-3


@pytest.mark.parametrize("kind", ["ppo", "ddpg", "sac"])
def test_an_actor_gives_the_policys_actions(kind):
    stored = read_network(trained(kind))
    stored.weights["output.weight"] = stored.weights["output.weight"] * 100  # to reach the bounds
    write_network(Path("bold.pkl"), stored)
    greedy = {"test_policy": "final"} if kind == "ppo" else {}
    session = exported("bold.pkl", *flags(**greedy))
    policy = glueq.load_policy("bold.pkl", **greedy)
    space = environment_of(kind).observation_space
    space.seed(0)
    observations = [space.sample() for _ in range(30)]
    actions = split(stored.task.actions, batched(list(map(policy.act, observations))), "action")
    for name, leaf in leaves(stored.task.actions).items():
        inputs = inputs_of("bold.pkl", batched(observations))
        (found,) = session.run([f"action/{name}".rstrip("/")], inputs)
        assert found.dtype == leaf.dtype
        np.testing.assert_allclose(found, actions[name], rtol=0, atol=1e-4)


def test_pong_agrees_and_says_what_lies_outside_the_graph():
    ended = command("export", "pong")
    assert "Input: observation, batch×4×84×84 uint8" in ended.out
    session = onnxruntime.InferenceSession("pong.onnx")
    batch = np.random.default_rng(1).integers(256, size=(5, 4, 84, 84), dtype=np.uint8)
    (values,) = session.run(None, {"observation": batch})
    np.testing.assert_allclose(values, glueq.load_network("pong").q_values(batch), 0, 1e-4)

    said = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert said["glueq.action_codes"] == [0, 1, 3, 4, 11, 12]
    assert "resize to 84×84 (bilinear)" in said["glueq.preprocessing"]
    assert os.fsencode(ROOT) not in Path("pong.onnx").read_bytes()


def test_deep_q_rls_file_agrees():
    session, random = (
        exported(old_file("old.pkl"), "--resize-method=crop"),
        np.random.default_rng(2),
    )
    shapes = {"screen": (84, 84), "ram": (128,)}
    batch = {name: random.integers(256, size=(2, 4, *s), dtype="u1") for name, s in shapes.items()}
    (values,) = session.run(None, {f"observation/{name}": part for name, part in batch.items()})
    np.testing.assert_allclose(values, glueq.load_network("old.pkl").q_values(batch), 0, 1e-4)
    assert "keeping the proportions" in session.get_modelmeta().description


@settings(max_examples=60)
@given(
    strategies.integers(5, 300),
    strategies.integers(5, 300),
    strategies.sampled_from(["rc", "rc3", "rc4", "3rc", "2rc3", "23rc"]),
    strategies.sampled_from([("uint8", 255), ("float32", 1), ("float64", 255)]),
    strategies.sampled_from([1, 2]),
    strategies.booleans(),
)
@example(168, 168, "rc3", ("uint8", 255), 1, False)  # OpenCV halves by another route
@example(84, 84, "rc3", ("uint8", 255), 1, False)
@example(210, 160, "2rc3", ("uint8", 255), 2, False)
def test_the_graph_makes_the_same_frames(rows, columns, axes, kind, version, keep_colour):
    shape = tuple({"r": rows, "c": columns}.get(axis) or int(axis) for axis in axes)
    leaf = Box(shape, kind[0], (0,), (kind[1],))
    chosen = NetworkSettings(network_type="linear", keep_colour=keep_colour)
    stored = architecture_of(
        {},
        {"first_preprocessing": version == 1},
        Task("gymnasium", "", leaf, Discrete(1)),
        lambda task: plan_architecture(task.observations, 1, chosen),
    )
    architecture = msgspec.convert(stored, Architecture)
    pictures = (np.random.default_rng(0).random((2, *leaf.shape)) * kind[1]).astype(kind[0])
    expected = Preprocessor(leaf, architecture)({"": pictures})[""]
    found = to_frames(torch.tensor(pictures)[None], leaf, architecture.branches[0])[0]
    np.testing.assert_allclose(found, expected, 1e-6)  # so bytes are equal


def test_a_module_that_onnx_cannot_express_is_refused_and_no_file_is_touched():
    write(
        "moody.py",
        "import torch\n"
        "class Moody(torch.nn.Linear):\n"
        "    def __init__(self, shape, actions):\n"
        "        super().__init__(2, actions)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x[:, 0] if x.sum() > 0 else -x[:, 0])\n",
    )
    run = train(spec("Walk"), network_module="moody.py:Moody")
    write("kept.onnx", "earlier")
    assert "cannot express the module moody.py:Moody" in refusal(
        command("export", run, "--out=kept.onnx")
    )
    assert Path("kept.onnx").read_text() == "earlier"
    assert "must end in .onnx" in refusal(command("export", run, "--out", run / "network_best.pkl"))
