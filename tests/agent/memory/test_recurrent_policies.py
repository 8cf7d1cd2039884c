"""A recurrent network takes the same actions wherever it is played."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import glueq

from memory_support import DQN, PPO, Numbered
from plugin_support import command
from serving_support import serving
from support import train_in_process
from user_environments import Sampled, Walk

MIXED = spaces.Dict(arm=spaces.Box(-1, 3, (2,)), keys=spaces.MultiDiscrete([2, 3], start=[1, 0]))
# So large a rate makes the actions depend on the memory, though nothing is learnt.
RESTLESS = {"learning_rate": 0.1, "test_length": 0}
KINDS = {
    "dqn": (Walk, DQN | {"recurrent": "lstm", "average_steps": 0}),
    "ppo": (lambda: Sampled(spaces.Box(-5, 5, (2,)), MIXED), PPO | {"test_policy": "final"}),
}


def episode(env, seed, policy):
    """Yields each observation, the reward that came with it, and the action."""
    (observation, _), reward, is_over = env.reset(seed=seed), None, False
    policy.reset()
    while not is_over:
        action = policy.act(observation, reward=reward)
        yield observation, reward, action
        observation, reward, is_over, *_ = env.step(action)


def numbers(action):
    return np.hstack(list(action.values())) if isinstance(action, dict) else np.array([action])


@pytest.fixture(params=KINDS)
def played(request):
    """The environment's maker, a run, and three of `load_policy`'s episodes."""
    make, settings = KINDS[request.param]
    run = train_in_process(env=make, **settings | RESTLESS)
    policy = glueq.load_policy(run)
    return make, run, [list(episode(make(), seed, policy)) for seed in range(3)]


def test_interleaved_clients_act_as_load_policy_does(played):
    make, run, episodes = played
    with serving(run.path) as served:
        clients = [glueq.PolicyClient(served.address) for _ in episodes]
        for _ in range(2):
            plays = [episode(make(), seed, client) for seed, client in enumerate(clients)]
            for turn in zip(*map(zip, plays, episodes), strict=True):
                for found, expected in turn:
                    np.testing.assert_allclose(numbers(found[2]), numbers(expected[2]), atol=1e-5)
        with pytest.raises(ValueError, match="reward="):
            clients[0].act(episodes[0][0][0])
        for client in clients:
            client.close()


def test_the_exported_graph_and_the_module_act_as_load_policy_does(played):
    onnxruntime = pytest.importorskip("onnxruntime")
    _, run, episodes = played
    assert command("export", run.path, "--out=policy.onnx").status == 0
    session, module = onnxruntime.InferenceSession("policy.onnx"), glueq.load_module(run)
    names, state = [x.name for x in session.get_outputs()], np.zeros((3, module.state_size), "f4")
    last = {"arm": np.ones((3, 2), "f4"), "keys": np.ones((3, 2), int)}  # a start ignores it
    last, states = np.ones(3, int) if "q_values" in names else last, []
    for steps in zip(*episodes, strict=True):
        observations, rewards, actions = zip(*steps, strict=True)
        carried = {"state": state, "last_reward": np.float32([each or 7 for each in rewards])}
        by_leaf = {"last_action": last}
        if isinstance(last, dict):
            by_leaf = {f"last_action/{leaf}": each for leaf, each in last.items()}
        inputs = {"observation": np.array(observations)} | carried | by_leaf
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        with torch.no_grad():
            for name, each in module(inputs["observation"], last_action=last, **carried).items():
                np.testing.assert_allclose(each, outputs[name], atol=1e-4, rtol=1e-4)
        if isinstance(last, dict):
            last = {leaf: outputs[f"action/{leaf}"] for leaf in last}
            found = np.hstack(list(last.values()))
        else:
            last = outputs["q_values"].argmax(axis=1)
            found = last[:, None]
        np.testing.assert_allclose(found, list(map(numbers, actions)), atol=1e-4)
        states.append(state := outputs["next_state"])
    assert np.ptp(states, axis=0).max() > 0.1


def test_a_policy_remembers_its_steps_and_rewards_until_it_is_reset():
    policy = glueq.load_policy(
        train_in_process(**PPO | RESTLESS, env=KINDS["ppo"][0]), test_policy="final"
    )
    blank = np.zeros(2, np.float32)

    def arms(reward):
        policy.reset()
        return [policy.act(blank, reward=reward)["arm"].tolist() for _ in range(3)]

    assert arms(1) == arms(1) != arms(-5)
    assert arms(1)[0] == arms(-5)[0] != arms(1)[1]


def test_whatever_lacks_a_memory_or_a_reward_is_refused():
    run, blank = train_in_process(**DQN, env=Numbered), np.zeros(3, np.float32)
    policy = glueq.load_policy(run)
    policy.act(blank)
    with pytest.raises(ValueError, match="--reward-input false"):
        policy.act(blank)
    for reward in np.nan, "1", [1, 2]:
        with pytest.raises(ValueError, match="one finite number"):
            policy.act(blank, reward=reward)
    with pytest.raises(ValueError, match="--recurrent"):
        glueq.load_network(run)
    with pytest.raises(ValueError, match="state, last_action and last_reward"):
        glueq.load_module(run)(blank[None])
    policy = glueq.load_policy(train_in_process(**DQN, env=Numbered, reward_input=False))
    assert {policy.act(blank) for _ in range(3)} <= {0, 1, 2}
