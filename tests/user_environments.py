"""Environments as users write them, well and badly. Tests name them by `spec("Name")`."""

import os
import random
import types
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import glueq

# A run of a small fraction of a second. Its epochs end in the middle of an episode.
QUICK = {
    "epochs": 1,
    "steps_per_epoch": 50,
    "test_length": 0,
    "num_envs": 2,
    "test_envs": 2,
    "replay_start_size": 20,
    "max_history": 500,
    "batch_size": 4,
    "update_frequency": 8,
    "n_step": 2,
    "threads": 1,
}


def spec(name):
    return f"{__file__}:{name}"


class Walk(gymnasium.Env):
    """Its observations depend on the seed and on every action and draw so far."""

    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=9):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.draw(), 0
        return self.observe(), {}

    def step(self, action):
        self.position += action - 1 + self.draw()
        self.time += 1
        return self.observe(), -abs(self.position), self.time == self.length, False, {}

    def draw(self):
        return self.np_random.uniform(-1, 1)

    def observe(self):
        return np.array([self.position, self.time], np.float32)


def make_walk(length=4):
    return Walk(length)


class Unseeded(Walk):
    def draw(self):
        return random.SystemRandom().uniform(-1, 1)


class GlobalGenerator(Walk):
    """It draws from the global generators, both as it is made and as it plays."""

    def __init__(self, length=9):
        super().__init__(length)
        self.drift = np.random.uniform(-0.1, 0.1) * random.random()

    def draw(self):
        return self.drift + np.random.normal(0, 0.3) + random.gauss(0, 0.3)


class TorchGenerator(Walk):
    def __init__(self):
        super().__init__()
        import torch

        self.torch = torch

    def draw(self):
        return self.torch.rand(()).item()


class Curriculum(Walk):
    """Each episode depends on how many came before, so its replay alone cannot rebuild it."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def draw(self):
        return super().draw() / self.episodes


class Promoted(Walk):
    """It pays double from its fifth episode on. Until then, no episode shows the count."""

    def __init__(self):
        super().__init__()
        self.progress = types.SimpleNamespace(episodes=0)

    def reset(self, *, seed=None, options=None):
        self.progress.episodes += 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (1 + (self.progress.episodes >= 5)), *rest


class SavedCurriculum(Curriculum):
    def get_state(self):
        return {"position": self.position, "time": self.time, "episodes": self.episodes}

    def set_state(self, state):
        vars(self).update(state)


class SavedWalk(Walk):
    def get_state(self):
        return self.position, self.time

    def set_state(self, state):
        self.position, self.time = state


class Forgetful(SavedWalk):
    def set_state(self, state):
        self.time = state[1]


class CannotRestore(SavedWalk):
    def set_state(self, state):
        self.position, self.time, self.extra = state


class OpaqueState(Walk):
    """Its two methods are for tree search, and use an object of its own."""

    def get_state(self):
        return types.SimpleNamespace(position=self.position, time=self.time)

    def set_state(self, state):
        self.position, self.time = state.position, state.time


class Shared(Walk):
    """A simulator whose position is one for the whole process."""

    position = property(lambda _: Shared.value, lambda _, new: setattr(Shared, "value", new))


class OnlyOne(Walk):
    """A robot. It notes its life in a file, and refuses a twin in its process."""

    exists = False

    def __init__(self):
        super().__init__()
        if OnlyOne.exists:
            raise OSError("the port is in use")
        OnlyOne.exists = True
        self.note("open")

    def close(self):
        OnlyOne.exists = False
        self.note("close")

    def note(self, event):
        with Path("robot.log").open("a") as log:
            log.write(f"{event} {os.getpid()}\n")


class OldGym:
    """The same task as Walk, cut off where that terminates."""

    observation_space, action_space = Walk.observation_space, Walk.action_space

    def seed(self, seed):
        self.walk, self.next_seed = Walk(), seed

    def reset(self):
        return self.walk.reset(seed=self.next_seed)[0]

    def step(self, action):
        observation, reward, done, _, _ = self.walk.step(action)
        return observation, reward, done, {"TimeLimit.truncated": True} if done else {}


class GlueWalk(glueq.Environment):
    """The same task as Walk."""

    def init(self):
        self.walk = Walk()
        self.observation_space, self.action_space = Walk.observation_space, Walk.action_space

    def start(self, seed):
        return self.walk.reset(seed=seed)[0]

    def step(self, action):
        observation, reward, terminal, _, _ = self.walk.step(action)
        return reward, observation, terminal


class Sampled(gymnasium.Env):
    """Shows samples of any space, and insists that each action is in the other."""

    def __init__(self, observations=Walk.observation_space, actions=Walk.action_space):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observation_space.sample(), 1.0, self.time == 5, False, {}


class Masked(Walk):
    """One action is illegal at each step, and taking it raises."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def step(self, action):
        assert self.legal()[action], "an illegal action"
        observation, reward, ended, _, _ = super().step(action)
        return observation, reward, False, ended, self.info()

    def legal(self):
        return np.arange(3) != int(abs(self.position) * 1000) % 3

    def info(self):
        return {"action_mask": self.legal().astype(np.int8)}


class MaskMethod(Masked):
    def action_masks(self):
        return self.legal().tolist()

    def info(self):
        return {}


class UnseededMasked(Masked, Unseeded):
    pass


class Faulty(Walk):
    """Goes wrong in the way that `fault` names."""

    def __init__(self, fault):
        super().__init__(length={"endless": -1, "timer": 25}.get(fault, 9))
        self.fault, self.buffer = fault, np.zeros(2, np.float32)
        if fault == "constructor":
            raise KeyError("no such level")

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        observation = observation.clip(-100, 100)
        self.buffer[:] = observation
        match self.fault:
            case "raises":
                reward = 1 / 0
            case "exits":
                raise SystemExit(0)
            case "shape":
                observation = np.zeros(3, np.float32)
            case "nothing":
                observation = None
            case "nan_observation":
                observation[0] = np.nan
            case "nan_reward":
                reward = np.nan
            case "two_rewards":
                reward = [1, 2]
            case "no_reward":
                reward = 0
            case "three_values":
                return observation, reward, terminated
            case "dtype":
                observation = observation.astype(np.float64)
            case "bounds":
                observation[1] = 250
            case "buffer":
                observation = self.buffer
            case "empty_mask":
                info = {"action_mask": [0, 0, 0]}
            case "short_mask":
                info = {"action_mask": [1, 1]}
            case "logit_mask":
                info = {"action_mask": [0, -np.inf, 0]}
            case "late_mask":
                info = {"action_mask": [1, 1, 0]}
        return observation, reward, terminated, truncated, info


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Plus100(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 100


def brief(env):
    return gymnasium.wrappers.TimeLimit(env, 5)


class Smoothed(gymnasium.ObservationWrapper):
    """A wrapper with a state of its own, which lasts an episode."""

    def reset(self, **keywords):
        self.average = 0
        return super().reset(**keywords)

    def observation(self, observation):
        self.average = (self.average + observation) / 2
        return self.average
