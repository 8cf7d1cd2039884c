"""Wrappers around glueq's own Atari games, training wrappers, and `glueq.make_env`."""

import json
import pickle
import tomllib

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import FlattenObservation, NormalizeReward

import glueq

from plugin_support import ONE_COPY, column, evaluate, train
from support import ROOT, TINY_ATARI, outcome, read_csv, train_in_process
from user_environments import Plus100, Walk, brief, spec

SMALL = TINY_ATARI | {"rom": "breakout", "layer": ["4"], "frame_cap": 200}


def config(run):
    return tomllib.loads((run.path / "config.toml").read_text())


class Recording(glueq.Callback):
    def __init__(self):
        self.steps = []

    def on_step(self, progress, step):
        self.steps.append(step)

    def on_training_end(self, progress):
        self.sample = progress.sample_replay(2000)


def test_a_wrapper_gets_the_preprocessed_game_which_keeps_its_preset_and_protocol():
    class Blinded(gymnasium.ObservationWrapper):
        def observation(self, observation):
            assert (observation.shape, observation.dtype) == ((84, 84), np.uint8)
            return np.concatenate([np.zeros((40, 84), np.uint8), observation[40:]])

    seen, whole = Recording(), {"epochs": 1, "steps_per_epoch": 300, "frame_cap": 0}
    settings = SMALL | whole | {"test_frame_cap": 108_000, "test_length": 0, "num_envs": 1}
    settings |= {"replay_start_size": 290}
    plain = train_in_process(**settings)
    run = train_in_process(**settings, wrapper=Blinded, training_wrapper=Plus100, callbacks=seen)
    changed = {name for name, value in config(run).items() if config(plain).get(name) != value}
    assert changed == {"wrapper", "training_wrapper"}
    assert json.loads((run.path / "run.json").read_text())["protocol"] == "fast"
    assert all(step.reward >= 100 and not step.observation[:40].any() for step in seen.steps)
    (score, *_), (length, *_), (frames, *_) = (
        column(run.path, x) for x in ("score", "length", "frames")
    )
    assert score == sum(step.reward - 100 for step in seen.steps[: int(length)])
    assert 0 < frames - 4 * (length - 1) <= 34  # with the no-ops
    # Each lost life ends a return, and not just the last.
    ends = {each.tobytes() for each in seen.sample.next_observations[seen.sample.terminal]}
    assert len(ends) >= 4


def test_a_wrapped_game_resumes_exactly_in_any_transport_and_is_evaluated_with_its_wrapper():
    wrappers = {"wrapper": [spec("brief")], "training_wrapper": [spec("Plus100")]}
    settings = SMALL | wrappers | {"repeat_action_probability": 0.25}
    run = train_in_process(**settings | {"epochs": 1})
    glueq.train(resume=run.path, epochs=2, quiet=True, transport="zeromq", env_processes=2)
    assert outcome(run) == outcome(train_in_process(**settings))
    assert evaluate(run.path)["lengths"] == [5] * 3
    assert str(ROOT).encode() not in (run.path / "network_best.pkl").read_bytes()


def test_a_wrapper_may_change_the_observations_but_not_the_actions():
    def halved(env):
        return gymnasium.wrappers.ResizeObservation(env, (42, 42))

    def two_actions(env):
        return gymnasium.wrappers.TransformAction(env, int, gymnasium.spaces.Discrete(2))

    run = train_in_process(**SMALL, wrapper=halved)
    env = halved(glueq.make_env("breakout"))
    assert glueq.load_policy(run, env=env).act(env.reset(seed=0)[0]) in range(4)
    with pytest.raises(ValueError, match="choose the actions with --action-set"):
        train_in_process(**SMALL, wrapper=two_actions)


def test_a_training_wrapper_is_left_out_of_evaluations_and_of_what_a_network_needs():
    run = train(spec("Walk"), training_wrapper=[brief, NormalizeReward], test_length=5)
    assert set(column(run, "length")) == {5}
    assert {row["phase"] for row in read_csv(run / "info.csv")} == {"train"}
    assert evaluate(run)["lengths"] == [9] * 3
    assert glueq.load_policy(run).act([0, 0]) in range(3)
    state = pickle.loads((run / "network_best.pkl").read_bytes())["wrapper_state"]
    assert state["moments"]["NormalizeReward/return_rms"][0] == pytest.approx(50, abs=1e-3)


def test_a_training_wrapper_that_evaluation_could_not_do_without_is_refused():
    with pytest.raises(ValueError, match="FlattenObservation changes a space"):
        train("FrozenLake-v1", training_wrapper=FlattenObservation)
    with pytest.raises(ValueError, match="both trains and evaluates"):
        train(Walk(), training_wrapper=Plus100, test_length=5, **ONE_COPY)


def test_make_env_is_a_gymnasium_environment_with_a_runs_settings():
    check_env(glueq.make_env("Breakout"), skip_render_check=True)
    env = glueq.make_env("ALE/Breakout-v5", protocol="machado", test_frame_cap=20)
    env.reset(seed=0)
    assert env.action_space.n == 18
    assert [env.step(0)[3] for _ in range(4)] == [False, False, False, True]
    assert env.render().shape == (210, 160, 3)
    with pytest.raises(ValueError, match="takes no frameskip; did you mean frame_skip"):
        glueq.make_env("pong", frameskip=2)


def test_the_shipped_network_wins_points_in_make_env():
    env, policy = glueq.make_env("pong"), glueq.load_policy("pong")
    observation, points = env.reset(seed=1)[0], 0
    for _ in range(500):
        observation, reward, *_ = env.step(policy.act(observation))
        points += reward
    assert points >= 3
