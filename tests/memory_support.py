"""Tasks and users' parts for the tests of recurrent agents."""

import gymnasium
import numpy as np
import torch
from torch import nn

import glueq

CORE = {"recurrent": "gru", "recurrent_units": 8, "sequence_steps": 6, "layer": ["8"]}
SCHEDULE = {"epochs": 2, "steps_per_epoch": 90, "test_length": 12, "num_envs": 3, "test_envs": 2}
DQN = CORE | SCHEDULE | {"replay_start_size": 30, "max_history": 90, "update_frequency": 9}
DQN |= {"agent": "dqn", "batch_size": 18, "n_step": 3, "burn_in_steps": 2, "threads": 1}
PPO = CORE | SCHEDULE | {"agent": "ppo", "rollout_steps": 40, "rollout_passes": 2}
PPO |= {"batch_size": 18, "threads": 1}


def spec(name):
    return f"{__file__}:{name}"


class Numbered(gymnasium.Env):
    """It shows its episode's random name, its step, and the episode's length.

    A step pays its number. An episode of even length is truncated, and any other ends.
    """

    observation_space = gymnasium.spaces.Box(0, 10, (3,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.float32([self.np_random.random(), 0, self.np_random.integers(1, 10)])
        return self.shown.copy(), {}

    def step(self, action):
        self.shown[1] += 1
        _, step, length = self.shown.tolist()
        is_over = step == length
        return self.shown.copy(), step, is_over and step % 2 == 1, is_over and step % 2 == 0, {}


class Recall(gymnasium.Env):
    """One of three cues is shown, and naming it pays five steps later. Masks forbid at random."""

    observation_space = gymnasium.spaces.Discrete(5)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(3)), 0
        return self.cue, self.info()

    def step(self, action):
        assert self.legal[action], "an illegal action"
        is_over, self.steps = self.steps == 5, self.steps + 1
        reward = float(is_over and action == self.cue)
        return 3 + (self.steps == 5), reward, is_over, False, self.info()

    def info(self):
        only = np.arange(3) == self.np_random.integers(3)  # so that no action can carry the cue
        self.legal = only | (self.steps == 5)
        return {"action_mask": self.legal}


class Witness(nn.Module):
    """An add-on that changes no weight. Each update's sequences must repeat what acting did."""

    seen = []

    def __init__(self, sizes):
        super().__init__()

    def loss(self, batch, online, target):
        for network, states in (online, batch.states), (target, batch.next_states):
            alone = network([each.clone() for each in states])  # from each step's stored memory
            torch.testing.assert_close(network(states), alone, atol=1e-5, rtol=1e-4)
        self.seen.append(batch)
        return glueq.builtin_loss(batch, online, target)


class Contrary(Witness):
    """It takes another action than the agent chose."""

    def act(self, step, online):
        return (step.actions + 1) % 3


class Encoder(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Flatten(), nn.Linear(int(np.prod(shape)), 5), nn.Tanh())
