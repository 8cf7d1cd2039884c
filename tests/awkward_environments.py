"""One-step environments whose observation shows which of two actions pays. Chance scores 0.5."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Sign(gymnasium.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-1, 1, (1,), np.float32)

    def show(self, side):
        return np.float32([2 * side - 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.show(self.side), {}

    def step(self, action):
        return self.show(self.side), float(action == self.side), True, False, {}


class Filled(Sign):
    """Every element is `level`, or `level + gap`."""

    def __init__(self, space, level, gap):
        self.observation_space, self.level, self.gap = space, level, gap

    def show(self, side):
        space = self.observation_space
        return np.full(space.shape, self.level + self.gap * side, space.dtype)


class Mixed(Sign):
    """A part of each kind that the first release preprocessed differently."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 1, (36, 40, 3), np.float32),
        clock=spaces.Box(0, np.inf, (1,), np.float64),
        stack=spaces.Box(0, 255, (2, 5, 5, 3), np.uint8),
        table=spaces.Box(0, 1, (6, 6), np.float32),
    )

    def show(self, side):
        parts = self.observation_space.items()
        return {
            name: np.full(part.shape, 9 * side if name == "stack" else 0.3 + 0.4 * side, part.dtype)
            for name, part in parts
        }


class Offset(gymnasium.Env):
    """Episodes of seven such steps, far from zero, so that a normalising wrapper matters."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def show(self):
        self.side = int(self.np_random.integers(2))
        return np.float32([1000 + self.side, self.np_random.normal(-50, 5)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        choice = action if self.action_space.shape == () else int(action[0] > 0)
        reward = float(choice == self.side)
        return self.show(), reward, self.time == 7, False, {}


class RealOffset(Offset):
    action_space = spaces.Box(-1, 1, (1,), np.float32)


def stacked_after_normalising():
    wrappers = gymnasium.wrappers
    env = wrappers.FrameStackObservation(wrappers.NormalizeObservation(Offset()), 2)
    return wrappers.NormalizeReward(env)


class Centred(gymnasium.ObservationWrapper):
    """A user's own normaliser, which knows nothing of glueq."""

    def __init__(self, env):
        super().__init__(env)
        self.count, self.mean = 0, None

    def observation(self, observation):
        self.count += 1
        self.mean = observation if self.mean is None else self.mean
        self.mean = self.mean + (observation - self.mean) / self.count
        return observation - self.mean


class SavedCentred(Centred):
    def get_state(self):
        return self.count, self.mean

    def set_state(self, state):
        self.count, self.mean = state


class Sticky(Offset):
    """As in MinAtar, an action sometimes sticks, even the last of the episode before."""

    last_action = 0

    def step(self, action):
        self.last_action = self.last_action if self.np_random.random() < 0.1 else action
        return super().step(self.last_action)


class Painted(Sign):
    """As MinAtar does, it draws in floats."""

    def __init__(self, render_mode=None, level=0.5):
        self.render_mode, self.level = render_mode, level

    def render(self):
        return np.full((4, 6, 3), self.level)
