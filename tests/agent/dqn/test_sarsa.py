"""SARSA(λ) and the random agent."""

import json
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import glueq
from glueq.agent.dqn.sarsa import SarsaAgent
from glueq.agent.random.agent import RandomAgent
from glueq.cli import main
from glueq.glue.gymnasium_spaces import from_gymnasium, in_own_types
from glueq.glue.messages import AgentCalls, AgentSetup, Call, Task
from glueq.glue.spaces import Discrete, from_row, row_of

from support import outcome, read_csv, train_in_process

SHORT = {"epochs": 2, "steps_per_epoch": 45, "test_length": 8, "num_envs": 3, "test_envs": 2}
TAXI = SHORT | {"env": "Taxi", "frame_cap": 20, "test_frame_cap": 10}  # it masks its actions


@pytest.mark.parametrize(("trace_decay", "clip"), [(0.0, 0), (0.9, 0), (0.9, 0.5), (1.0, 1)])
def test_on_a_linear_network_it_is_the_textbooks_tabular_sarsa(trace_decay, clip, device):
    """Three copies, of which a random few take part in each round."""
    rate, discount, random = 0.1, 0.9, np.random.default_rng(0)
    settings = {
        **{"network_type": "linear", "phi_length": 1, "update_rule": "sgd", "rewards": "raw"},
        **{"learning_rate": rate, "discount": discount, "trace_decay": trace_decay},
        **{"freeze_interval": -1, "epsilon_schedule": "0.5", "clip_delta": clip, "device": device},
    }
    agent = SarsaAgent()
    agent.init(AgentSetup(settings, 0, Task("gymnasium", "walk", Discrete(4), Discrete(3)), 3))
    q, traces, last = np.zeros((4, 3)), np.zeros((3, 4, 3)), {}
    for _ in range(120):
        copies = sorted(random.choice(3, random.integers(1, 4), replace=False).tolist())
        calls = [Call(random.choice([1] * 6 + [2, 3])) if c in last else Call.START for c in copies]
        states, rewards = random.integers(4, size=len(copies)), random.normal(size=len(copies))
        lost = (random.random(len(copies)) < 0.1).tolist()
        choices = agent.step(AgentCalls(copies, calls, {"": states}, rewards.tolist(), lost))
        agent.learn_pending()

        actions, change = iter(choices.actions.get("", ())), np.zeros_like(q)
        for copy, call, state, reward, died in zip(
            copies, calls, states, rewards, lost, strict=True
        ):
            action = next(actions) if call <= Call.STEP else q[state].argmax()
            is_terminal = call == Call.END or died
            if call != Call.START:
                error = reward + discount * q[state, action] * (not is_terminal) - q[last[copy]]
                traces[copy] *= discount * trace_decay
                traces[copy][last[copy]] += 1
                change += rate * np.clip(error, -(clip or np.inf), clip or np.inf) * traces[copy]
            traces[copy] *= call == Call.STEP and not is_terminal
            last[copy] = state, action
            if call > Call.STEP:
                del last[copy]
        q += change
        np.testing.assert_allclose(agent.network()["weights"]["output.weight"].T, q, atol=1e-5)
    agent.cleanup()
    assert np.abs(q).max() > 0.2


def test_through_convolutions_a_vanishing_trace_gives_the_update_without_traces():
    settings = SHORT | {"env": "glueq/Catch-v0", "agent": "sarsa", "epochs": 1, "test_length": 0}
    settings |= {"update_rule": "sgd", "learning_rate": 0.01, "epsilon_schedule": 1}
    plain, faint, traced = (
        pickle.loads((run.path / "network_file_1.pkl").read_bytes())["weights"]
        for run in (train_in_process(**settings, trace_decay=each) for each in (0, 1e-9, 0.9))
    )
    for name, weights in plain.items():
        np.testing.assert_allclose(faint[name], weights, atol=1e-5)
    assert np.abs(traced["branch1_conv1.weight"] - plain["branch1_conv1.weight"]).max() > 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        TAXI | {"agent": "sarsa", "noisy": 0.5, "dueling": True, "target_tau": 0.1},
        TAXI | {"agent": "sarsa", "trace_decay": 0},
        SHORT | {"agent": "sarsa", "env": "glueq/Catch-v0", "steps_per_epoch": 40},
        TAXI | {"agent": "random"},
        SHORT | {"agent": "random", "env": "Pendulum-v1", "frame_cap": 7, "test_frame_cap": 7},
    ],
    ids=["traces", "no traces", "pictures", "random with masks", "random reals"],
)
def test_a_resumed_run_is_the_unbroken_one(settings):
    whole = train_in_process(**settings)
    halted = train_in_process(**settings | {"epochs": 1})
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)
    assert len(whole.results) == 2


def test_sarsas_network_is_scored_played_and_trained_further_by_either_agent(capsys):
    train_in_process(**TAXI | {"epochs": 1}, agent="sarsa", run_dir="run", quiet=False)
    assert "sarsa, preset sarsa" in capsys.readouterr().out
    assert main(["eval", "run", "--episodes=2", "--json", "--quiet"]) == 0
    assert len(json.loads(capsys.readouterr().out)["scores"]) == 2
    assert glueq.load_policy("run").act(7) in range(6)
    for agent, expected in (("auto", "sarsa"), ("dqn", "dqn")):
        further = train_in_process(nn_file="run", agent=agent, epochs=1)
        assert f'agent = "{expected}"' in (further.path / "config.toml").read_text()


@pytest.mark.parametrize(
    "pair",
    [
        {"agent": "dqn", "trace_decay": 0.5},
        {"agent": "ppo", "trace_decay": 0.5},
        {"agent": "sarsa", "replay": "prioritised"},
        {"agent": "sarsa", "n_step": 3},
        {"agent": "sarsa", "loss": "mine.py:loss"},
        {"agent": "random", "learning_rate": 0.1},
    ],
    ids=str,
)
def test_a_setting_that_an_agent_would_ignore_is_refused(pair):
    with pytest.raises(ValueError) as refusal:
        train_in_process(env="CartPole-v1", **pair)
    assert all(f"--{name.replace('_', '-')}" in str(refusal.value) for name in pair)


def test_the_random_agent_covers_any_space_and_stays_inside_it():
    space = spaces.Dict(
        choice=spaces.Discrete(3, start=-1),
        whole=spaces.Box(-1, 1, (), np.int8),
        flags=spaces.MultiBinary(2),
        reals=spaces.Box(np.float32([2, 5, -np.inf, -np.inf]), np.float32([3, np.inf, -5, np.inf])),
    )
    task, agent = (
        Task("gymnasium", "any", Discrete(1), from_gymnasium(space, "action")),
        RandomAgent(),
    )
    agent.init(AgentSetup({}, 0, task, 1))
    rows = 600
    calls = AgentCalls([0] * rows, [Call.STEP] * rows, {}, [0.0] * rows, [False] * rows)
    actions = agent.step(calls).actions
    for row in range(rows):
        assert in_own_types(space, from_row(task.actions, row_of(actions, row))) in space
    for name in ("choice", "whole"):
        np.testing.assert_allclose(np.bincount(actions[name] + 1) / rows, [1 / 3] * 3, atol=0.06)
    np.testing.assert_allclose(actions["reals"].mean(axis=0), [2.5, 5.8, -5.8, 0], atol=0.12)


def test_the_random_agent_obeys_masks():
    class Strict(gymnasium.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    run = train_in_process(**TAXI, agent="random", wrapper=Strict)
    assert len(read_csv(run.path / "learning.csv")) >= 3
    assert not list(run.path.glob("*.pkl"))
