"""Users' tensors are taken as arrays, and their torch settings neither matter nor change."""

import contextlib

import numpy as np
import pytest
import torch

import glueq

from plugin_support import column, evaluate, train, write
from serving_support import MODULE, serving, trained
from support import outcome
from user_environments import Masked, Walk


def tensor(value, dtype=torch.float64):
    return torch.tensor(np.array(value), dtype=dtype, requires_grad=dtype.is_floating_point)


class Tensors(Masked):
    """The same task as Masked, in tensors that require a gradient wherever one can."""

    def reset(self, **keywords):
        observation, info = super().reset(**keywords)
        return tensor(observation), {"action_mask": tensor(info["action_mask"], torch.bfloat16)}

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        flags = tensor(terminated, torch.bool), tensor([truncated])
        info = {"action_mask": list(tensor(info["action_mask"])), "time": tensor(self.time)}
        return list(tensor(observation)), tensor(reward), *flags, info


def test_an_environment_of_tensors_trains_as_one_of_arrays():
    run, plain = train(Tensors), outcome(train(Masked))
    assert {name: part for name, part in outcome(run).items() if name != "info.csv"} == {
        name: part for name, part in plain.items() if name != "info.csv"
    }
    assert set(column(run, "last", "info.csv")) == {9}


def test_policies_clients_and_learners_take_tensors():
    run, observation, mask = trained("masked"), [0.5, 2.0], [0, 1, 0]
    assert glueq.load_policy(run).act(tensor(observation), tensor(mask)) == 1
    with serving(run) as server, glueq.PolicyClient(server.address) as client:
        assert client.act(tensor(observation), tensor(mask)) == 1
    q_values = glueq.load_network(run).q_values
    assert (q_values(tensor([observation])) == q_values([observation])).all()

    learner = glueq.Learner(Walk.observation_space, Walk.action_space)
    now = tensor(observation)
    learner.add(now, tensor(2, torch.int64), tensor(3), now, tensor(True, torch.bool))
    batch = learner.replay()
    assert (batch["actions"], batch["rewards"], batch["terminated"]) == ([2], [3], [True])
    assert learner.train({name: tensor(part) for name, part in batch.items()}) > 0


@contextlib.contextmanager
def changed(read, change, value):
    before = read()
    change(value)
    try:
        yield
    finally:
        change(before)


def torch_state():
    return (
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        ),
        (torch.get_float32_matmul_precision(), torch.get_rng_state().numpy().tobytes()),
    )


SETTINGS = {
    "float64": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "matmul": lambda: changed(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "device": lambda: torch.device("meta"),
    "no gradients": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


def everything(seen):
    """The results of each way to use glueq. `seen` gets the state that the environment meets."""

    class Looking(Walk):
        def step(self, action):
            seen.add(torch_state()[0][:2] + torch_state()[1])
            return super().step(action)

    run = train(Looking, network_module=MODULE, steps_per_epoch=40)
    actor = glueq.train(
        env=Walk, agent="ppo", rollout_steps=8, steps_per_epoch=16, epochs=1, test_length=0,
        num_envs=1, transport="in-process", quiet=True,
    )  # fmt: skip
    learner = glueq.Learner(Walk.observation_space, Walk.action_space, atoms=5)
    learner.add([0, 1], learner.act([0, 1]), 1.0, [1, 2], True)
    return (
        outcome(run),
        outcome(actor.path),
        glueq.load_network(run, network_module=MODULE).q_values([[0.3, 1]]).tolist(),
        glueq.load_policy(actor).act([0.3, 1]),
        learner.train(),
        learner.q_values([[0.3, 1]]).tolist(),
    )


def test_torchs_settings_change_no_result_and_are_left_alone():
    expected = everything(set())
    for name, setting in SETTINGS.items():
        with setting():
            before, seen = torch_state(), set()
            assert everything(seen) == expected, name
            assert torch_state() == before, name
            assert seen == {before[0][:2] + before[1]}, name


@pytest.mark.parametrize("place", ["env", "network_module"])
def test_a_users_file_that_changes_the_default_type(place):
    write(
        "doubles.py",
        "import torch\nfrom user_environments import Walk\nfrom user_networks import Wide\n"
        "torch.set_default_dtype(torch.float64)\n",
    )
    own = {"env": "doubles.py:Walk"} if place == "env" else {place: "doubles.py:Wide"}
    with changed(torch.get_default_dtype, torch.set_default_dtype, torch.float32):
        run = train(**{"env": "user_environments:Walk"} | own)
        assert evaluate(run)["episodes"] == 3
