"""glueq/DeepSea-v0: a treasure that random exploration almost never finds (Osband et al. 2020)."""

from typing import Any

import gymnasium
import numpy as np

from glueq.environment.tasks.arguments import whole

_ALL_MOVES_COST = 0.01


class DeepSea(gymnasium.Env[Any, Any]):
    """A diver sinks from the top left of a square, one row at each step, moving left or right.

    The observation is the cell's number. Each move to the right costs 0.01 / `size`, and an episode
    of only such moves ends with a treasure of 1. So the best score is 0.99, and the easiest is 0.
    Which of the two actions moves right differs from cell to cell, as `map_seed` chooses.
    """

    def __init__(self, size: int = 16, map_seed: int = 0) -> None:
        self._size = whole(size, "size", 2, 100)
        random = np.random.default_rng(whole(map_seed, "map_seed", 0, 2**63))
        self._right = random.integers(2, size=(size, size))
        self.observation_space = gymnasium.spaces.Discrete(size * size + 1)  # the last is the floor
        self.action_space = gymnasium.spaces.Discrete(2)
        self._row = self._column = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return 0, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        size, goes_right = self._size, bool(action == self._right[self._row, self._column])
        self._row += 1
        self._column = self._column + 1 if goes_right else max(self._column - 1, 0)
        reward = (self._column == size) - goes_right * _ALL_MOVES_COST / size
        cell = min(self._row * size + self._column, size * size)
        return cell, reward, self._row == size, False, {}

    def get_state(self) -> tuple[int, int]:
        return self._row, self._column

    def set_state(self, state: tuple[int, int]) -> None:
        self._row, self._column = state
