"""An environment with images and continuous actions, which no built-in task has."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Dial(gymnasium.Env):
    """The best action is the place of the image's bright column."""

    observation_space = spaces.Box(0, 255, (12, 12, 1), np.uint8)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = -abs(float(action[0]) - (self.column / 6 - 1))
        self.steps += 1
        return self.observe(), reward, self.steps == 10, False, {}

    def observe(self):
        self.column = int(self.np_random.integers(12))
        image = np.zeros((12, 12, 1), np.uint8)
        image[:, self.column] = 255
        return image
