"""Running statistics that make learning indifferent to the units of observations and rewards."""

import numpy as np

from glueq.glue.messages import State
from glueq.glue.spaces import Columns
from glueq.storage.architecture import Architecture

# Of the brightest value. The pixels' deviation would be far less, since few differ from the
# background, and the first layer's biases would then count for nothing beside a sprite.
_SPRITE_CONTRAST = 0.25


class Moments:
    """Each element's mean and variance, merged batch by batch (Chan, Golub and LeVeque)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.zeros(shape)

    def add(self, batch: np.ndarray) -> None:
        offsets = batch - self.mean
        self.count += len(batch)
        shift = offsets.sum(axis=0) / self.count
        kept = 1 - len(batch) / self.count
        self.variance = kept * self.variance + (offsets**2).sum(axis=0) / self.count - shift**2
        self.mean = self.mean + shift

    def get_state(self) -> State:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def set_state(self, state: State) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]


class Background:
    """Each pixel's usual value, by Boyer and Moore's majority vote."""

    _LEAST_LEAD = 0.2  # of the frames. A value that 60% of them have is sure to reach it

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._leader, self._lead = np.zeros(shape, np.uint8), np.zeros(shape, np.int32)

    def add(self, batch: np.ndarray) -> None:
        for frame in batch:
            np.copyto(self._leader, frame, where=self._lead == 0)
            self._lead += np.where(frame == self._leader, 1, -1)

    def pixels(self, moments: Moments) -> np.ndarray:
        """Whole numbers: where no value is clearly the usual one, the rounded mean."""
        is_clear = self._lead >= self._LEAST_LEAD * moments.count
        return np.where(is_clear, self._leader, moments.mean.round())

    def get_state(self) -> State:
        return {"leader": self._leader.copy(), "lead": self._lead.copy()}

    def set_state(self, state: State) -> None:
        self._leader[...], self._lead[...] = state["leader"], state["lead"]


class InputStatistics:
    """The `mean` and `deviation` weights of the normalised branches.

    Vectors are followed for the whole run, since their range grows with the agent's skill.
    Images are followed only until learning begins.
    """

    def __init__(self, architecture: Architecture, subtracts_background: bool = False) -> None:
        self._branches = {
            f"branch{index}_input": (branch, Moments(branch.frame_shape))
            for index, branch in enumerate(architecture.branches, 1)
            if branch.normalised
        }
        self._backgrounds = {
            name: Background(branch.frame_shape)
            for name, (branch, _) in self._branches.items()
            if subtracts_background and branch.frame_dtype == np.uint8
        }

    def observe(self, frames: Columns, learning: bool) -> dict[str, np.ndarray]:
        """Take in a batch of frames, and return the weights that it changed."""
        changed = {}
        for name, (branch, moments) in self._branches.items():
            is_picture = branch.kind == "picture"
            if is_picture and learning:
                continue
            column = frames[branch.leaf]
            if branch.dtype and not moments.count:
                moments.mean = column[0].astype(float)  # or rounding would hide a small variance
            moments.add(column)
            mean, variance = moments.mean, moments.variance
            variance, size = (variance.mean(), 1.0) if is_picture else (variance, mean**2)
            # An input that has never varied keeps its own units.
            varies = variance > (1e-28 if branch.dtype else 1e-12) * size + 1e-70
            changed[f"{name}.mean"] = mean
            changed[f"{name}.deviation"] = np.sqrt(np.where(varies, variance, branch.divisor**2))
            if background := self._backgrounds.get(name):
                background.add(column)
                changed[f"{name}.mean"] = background.pixels(moments)
                changed[f"{name}.deviation"] = np.array(_SPRITE_CONTRAST * branch.divisor)
            if branch.dtype == "float64":
                changed[f"{name}.mean_remainder"] = mean - mean.astype(np.float32)
        return changed

    def get_state(self) -> State:
        return {name: part.get_state() for name, part in self._parts().items()}

    def set_state(self, state: State) -> None:
        for name, part in self._parts().items():
            part.set_state(state[name])

    def _parts(self) -> dict[str, Moments | Background]:
        moments = {name: moments for name, (_, moments) in self._branches.items()}
        return moments | {f"{name}.background": each for name, each in self._backgrounds.items()}


class ReturnScale:
    """The root mean square of each environment's discounted sum of the rewards so far."""

    def __init__(self, num_envs: int, discount: float) -> None:
        self._discount = discount
        self._sums = [0.0] * num_envs
        self._count = 0
        self._mean_square = 0.0

    @property
    def value(self) -> float:
        return self._mean_square**0.5 or 1.0

    def observe(self, env_id: int, reward: float, starts: bool) -> None:
        total = self._sums[env_id] = 0.0 if starts else self._discount * self._sums[env_id] + reward
        if total:  # counting the zeros would blow sparse rewards up
            self._count += 1
            self._mean_square += (total * total - self._mean_square) / self._count

    def get_state(self) -> State:
        return {"sums": list(self._sums), "count": self._count, "mean_square": self._mean_square}

    def set_state(self, state: State) -> None:
        self._sums, self._count = list(state["sums"]), state["count"]
        self._mean_square = state["mean_square"]
