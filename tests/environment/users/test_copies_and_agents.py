"""Simulators that cannot share a process, users' agents, and glueq from a script."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import glueq
from glueq.launch import peers

from plugin_support import ONE_COPY, column, evaluate, refusal, train, train_command, write
from support import ROOT, flags, outcome, read_csv, run_glueq, train_in_process
from user_environments import QUICK, Masked, OnlyOne, Sampled, Walk, spec


def robot_log():
    return [line.split() for line in Path("robot.log").read_text().splitlines()]


class Diary(glueq.Agent):
    def __init__(self):
        self.calls, self.masks = [], []

    def init(self, observation_space, action_space, seed):
        self.spaces = observation_space, action_space
        self.calls.append(f"init {seed}")

    def start(self, observation):
        return self.choose("start", observation)

    def step(self, reward, observation):
        return self.choose("step", observation)

    def end(self, reward):
        self.calls.append("end")

    def message(self, text):
        self.calls.append(text)

    def cleanup(self):
        self.calls.append("cleanup")

    def choose(self, call, observation):
        assert self.spaces[0].contains(observation)
        self.calls.append(call)
        self.masks.append(self.action_mask)
        mask = self.action_mask
        return self.spaces[1].sample() if mask is None else np.flatnonzero(mask)[0]


def test_a_process_for_each_copy_keeps_global_state_apart(monkeypatch):
    # The agent stays in this process, which has already paid for importing torch.
    remote_peers = peers.remote_peers
    monkeypatch.setattr(
        peers,
        "remote_peers",
        lambda request: {k: v for k, v in remote_peers(request).items() if k != "agent"},
    )
    copies = {"num_envs": 2, "test_envs": 1}
    expected = outcome(train(spec("Walk"), **copies))
    assert outcome(train(spec("Shared"), **copies)) != expected
    run = train(spec("Shared"), process_per_copy=True, transport="zeromq", **copies)
    assert outcome(run) == expected
    # Nobody has to say it again.
    walk = evaluate(run, "--env", spec("Walk"), episodes=2)
    assert evaluate(run, episodes=2)["scores"] == walk["scores"]


def test_a_single_instance_trains_tests_and_is_closed():
    settings = {name: value for name, value in QUICK.items() if name not in ONE_COPY}
    settings |= {"epochs": 2, "test_length": 1}
    run = train_in_process(env=OnlyOne, single_instance=True, **settings).path
    assert [event for event, _ in robot_log()] == ["open", "close"]
    assert column(run, "step", "results.csv") == [50, 100]
    assert column(run, "length") == [9, 9, 9, 9, 9, 5] * 2  # cut off for each test
    assert evaluate(run / "network_best.pkl", "--env", spec("OnlyOne"))["lengths"] == [9] * 3


def test_a_single_instance_is_closed_when_the_run_is_refused():
    assert "one environment" in refusal(train_command(spec("OnlyOne"), "--single-instance"))
    assert [event for event, _ in robot_log()] == ["open", "close"]


def test_an_agent_hears_rl_glues_calls():
    diary = Diary()
    train(lambda: Walk(2), agent=diary, seed=7, steps_per_epoch=3, test_length=1, **ONE_COPY)
    assert diary.calls == [
        *("init 7", "start", "step", "end", "start", "step", "episode_end", "finish_epoch 1"),
        *("start_testing", "start", "step", "end", "finish_testing 1", "cleanup"),
    ]


def test_an_agent_is_given_the_mask():
    diary = Diary()
    train(Masked, agent=diary, **ONE_COPY)  # which raises on an illegal action
    assert {mask.sum() for mask in diary.masks} == {2}


def test_an_agent_gets_the_users_spaces_and_may_act_continuously():
    observations = spaces.Dict(
        b=spaces.Tuple([spaces.Discrete(2, start=4), spaces.Box(0, 1, (2,), np.bool_)]),
        a=spaces.Box(np.float32([0, -np.inf]), np.float32([1, 5])),
    )
    actions, diary = spaces.Box(-2, 2, (3,)), Diary()
    train(lambda: Sampled(observations, actions), agent=diary, **ONE_COPY)
    assert diary.spaces == (observations, actions)


def test_the_example_agent_in_its_own_process_never_breaks_taxis_mask():
    agent = f"{ROOT}/examples/own_agent.py:TabularQ"
    settings = flags(epochs=2, steps_per_epoch=300, test_length=1, run_dir="run")
    ended = run_glueq("train", "--env=Taxi", f"--agent={agent}", "--process-per-copy", *settings)
    assert ended.returncode == 0, ended.stderr
    episodes = read_csv("run/learning.csv")
    assert len(episodes) >= 4
    # An illegal pick-up or drop-off costs 10, and any other step at most 1.
    assert all(float(row["score"]) >= -int(row["length"]) for row in episodes)


def test_the_example_environment_trains_with_its_mask_and_info():
    run = train(f"{ROOT}/examples/gymnasium_environment.py:Orchard", steps_per_epoch=150)
    assert {row["name"] for row in read_csv(run / "info.csv")} == {"apples", "distance"}
    assert len(evaluate(run)["scores"]) == 3


def test_a_script_with_no_main_guard_trains_its_own_class():
    script = f"""
import json, sys
sys.path.append({str(ROOT / "tests")!r})
import glueq
from user_environments import QUICK, Walk

class Mine(Walk):
    pass

print("the script began")
run = glueq.train(env=Mine, run_dir="run", quiet=True, **QUICK | dict(test_length=1))
print(json.dumps([run.results[0]["step"], "torch" in sys.modules]))
"""
    ended = subprocess.run(
        [sys.executable, write("script.py", script)], capture_output=True, text=True, timeout=240
    )
    assert ended.returncode == 0, ended.stderr
    began, result = ended.stdout.splitlines()
    assert (began, json.loads(result)) == ("the script began", [50, False])
    assert outcome("run") == outcome(train(Walk, test_length=1))


@pytest.mark.parametrize(("name", "history"), [("Walk", 3), ("Masked", 1)])
def test_a_loaded_policy_plays_exactly_as_eval_does(name, history):
    run = train(spec(name), phi_length=history, steps_per_epoch=100)
    source = """
import gymnasium

class Seeds(gymnasium.Wrapper):
    def reset(self, *, seed, options=None):
        print(seed, file=open("seeds", "a"), flush=True)
        return super().reset(seed=seed)
"""
    write("seeds.py", source)
    expected = evaluate(run, "--wrapper=seeds.py:Seeds", "--test-epsilon=0", episodes=12)["scores"]

    policy, scores = glueq.load_policy(run), []
    environment = {"Walk": Walk, "Masked": Masked}[name]()
    for seed in Path("seeds").read_text().split():
        policy.reset()
        (observation, info), score = environment.reset(seed=int(seed)), 0.0
        for _ in range(environment.length):
            action = policy.act(observation, info.get("action_mask"))
            observation, reward, _, _, info = environment.step(action)
            score += reward
        scores.append(score)
    assert scores == expected
