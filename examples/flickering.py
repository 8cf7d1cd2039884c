"""Flickering Atari (Hausknecht and Stone 2015): each frame is blank with some probability.

glueq train --rom pong --wrapper examples/flickering.py:Flickering --recurrent gru
"""

import gymnasium
import numpy as np


class Flickering(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env, blank_share: float = 0.5) -> None:
        super().__init__(env)
        self.blank_share = blank_share

    def observation(self, observation: np.ndarray) -> np.ndarray:
        # The environment's generator is seeded by the run, and saved in its checkpoints.
        is_blank = self.np_random.random() < self.blank_share
        return np.zeros_like(observation) if is_blank else observation
