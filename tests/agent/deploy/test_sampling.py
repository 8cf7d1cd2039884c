"""PPO's policy is sampled wherever it is played, unless the user asks for its likeliest action."""

import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import glueq
from glueq.storage.demonstrations import DemonstrationFile
from glueq.storage.network_file import read_network, write_network

from plugin_support import command
from serving_support import serving
from support import train_in_process

ONE = np.ones(1, np.float32)
UNTRAINED = {"agent": "ppo", "epochs": 1, "steps_per_epoch": 8, "test_length": 0}


class Alternate(gymnasium.Env):
    """Twenty steps that look alike. Each change of action pays 1, so a greedy policy scores 0."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return ONE, {}

    def step(self, action):
        self.actions.append(action)
        return ONE, float(len(set(self.actions[-2:])) - 1), len(self.actions) == 20, False, {}


class Acting(gymnasium.Env):
    def __init__(self, actions, observation=ONE, observations=Alternate.observation_space):
        self.action_space, self.observation_space, self.seen = actions, observations, observation

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, True, False, {}


ENV = f"{__file__}:Alternate"


def with_outputs(outputs, *arguments):
    """A network file whose actor always gives these."""
    run = train_in_process(env=functools.partial(Acting, *arguments), **UNTRAINED)
    stored = read_network(run.path)
    stored.weights["output.weight"] = 0 * stored.weights["output.weight"]
    stored.weights["output.bias"] = np.float32(outputs)
    write_network(Path("actor.pkl"), stored)
    return "actor.pkl"


def test_evaluation_eval_and_record_sample_by_default_and_say_so():
    run = train_in_process(env=ENV, **UNTRAINED | {"test_length": 1000})
    assert run.results[0]["reward_per_epoch"] == pytest.approx(9.5, abs=1.5)
    assert run.settings["test_policy"] == "behaviour"
    scored = json.loads(command("eval", run.path, "--json").out)
    assert scored["mean"] == pytest.approx(9.5, abs=1.5)
    assert (scored["test_policy"], scored["softmax_beta"]) == ("behaviour", None)
    assert json.loads(command("eval", run.path, "--json", "--test-policy=final").out)["mean"] == 0

    assert command("record", run.path, "--steps=40", "--quiet").status == 0
    file = DemonstrationFile(Path("play.demo").read_bytes(), "play.demo")
    assert sum(block.rewards.sum() for block in file.blocks(file.header.task)) > 8


def test_a_run_that_was_evaluated_greedily_is_played_so_unless_asked():
    run = train_in_process(env=ENV, **UNTRAINED | {"test_length": 20, "test_policy": "final"})
    assert run.results[0]["reward_per_epoch"] == 0
    stored = read_network(run.path)
    del stored.settings["test_policy"]  # as in a file from before there was the setting
    write_network(Path("earlier.pkl"), stored)
    assert json.loads(command("eval", "earlier.pkl", f"--env={ENV}", "--json").out)["mean"] == 0
    for asked, actions in ((None, 1), ("behaviour", 2)):
        policy = glueq.load_policy("earlier.pkl", test_policy=asked)
        assert len({policy.act(ONE) for _ in range(30)}) == actions
    with pytest.raises(ValueError, match="--softmax-beta is for the tabular agent"):
        glueq.load_policy(run, softmax_beta=1)


def test_every_deployment_draws_from_the_same_distribution():
    onnxruntime = pytest.importorskip("onnxruntime")
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(-10, 10, (1,), np.float32)])
    network = with_outputs([*np.log([0.6, 0.3, 0.1]), 0.1], actions)
    policy, batch = glueq.load_policy(network), np.ones((1000, 1), np.float32)
    drawn = {"load_policy": [policy.act(ONE) for _ in batch]}
    with serving(network) as server, glueq.PolicyClient(server.address) as client:
        served = [client.act(ONE) for _ in range(20)]
    assert str(served) == str(drawn["load_policy"][:20])
    outputs = glueq.load_module(network)(batch)
    drawn["load_module"] = zip(outputs["action/0"], outputs["action/1"].detach(), strict=True)
    assert "samples the action" in command("export", network).out
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession("actor.onnx")
    drawn["onnx"] = zip(*session.run(["action/0", "action/1"], {"observation": batch}), strict=True)
    for name, pairs in drawn.items():
        choices, reals = np.array([(int(a), b.item()) for a, b in pairs]).T
        assert np.bincount(choices.astype(int)) / 1000 == pytest.approx([0.6, 0.3, 0.1], abs=0.08)
        assert (np.median(reals), reals.std()) == pytest.approx((1, 4.8), abs=1), name

    with (
        serving(network, test_policy="final") as server,
        glueq.PolicyClient(server.address) as client,
    ):
        assert [client.act(ONE)[0] for _ in range(20)] == [0] * 20


def test_a_sample_obeys_the_observations_mask():
    observation = {"action_mask": np.int8([0, 1, 1]), "seen": ONE}
    observations = spaces.Dict(action_mask=spaces.MultiBinary(3), seen=Alternate.observation_space)
    network = with_outputs([5, 0, 0], spaces.Discrete(3), observation, observations)
    policy = glueq.load_policy(network)
    assert {policy.act(observation) for _ in range(40)} == {1, 2}
    batch = {name: np.stack([part] * 40) for name, part in observation.items()}
    assert set(glueq.load_module(network)(batch)["action"].tolist()) == {1, 2}
