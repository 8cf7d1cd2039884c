"""A user's own environments, which the stored runs keep in their `code/` folders."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Sides(gymnasium.Env):
    """The observation shows one of two sides, and naming that side earns a point."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.side)
        self.steps += 1
        return self.observe(), reward, self.steps == 7, False, {"steps": self.steps}

    def observe(self):
        self.side = int(self.np_random.integers(2))
        return self.show(self.side, self.np_random.random())


class Colour(Sides):
    observation_space = spaces.Box(0, 255, (100, 120, 3), np.uint8)

    def show(self, side, noise):
        image = np.zeros((100, 120, 3), np.uint8)
        image[41:48, 13 + 60 * side : 22 + 60 * side] = 200 * side, 50, int(255 * noise)
        return image


class Floats(Sides):
    observation_space = spaces.Box(0, 1, (8, 8, 1), np.float32)

    def show(self, side, noise):
        image = np.full((8, 8, 1), noise / 100, np.float32)
        image[2:5, 4 * side : 4 * side + 3] = 0.7
        return image


class Doubles(Sides):
    """The first element's changes are mostly lost in float32."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def show(self, side, noise):
        return np.array([1e7 + noise, side, noise])


class Levels(Sides):
    """Its level outlasts an episode, so only `get_state` can bring it back."""

    observation_space = spaces.Box(0, 10, (3,), np.float32)
    level = 0

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed)

    def show(self, side, noise):
        return np.array([self.level / 10, side, noise], np.float32)

    def get_state(self):
        return {"level": self.level, "steps": self.steps, "side": self.side}

    def set_state(self, state):
        self.level, self.steps, self.side = state["level"], state["steps"], state["side"]
