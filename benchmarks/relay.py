"""An environment whose simulator is a child process, for the soak test."""

import subprocess

import gymnasium
import numpy as np


class Relay(gymnasium.Env):
    """Pays for naming the half that a random byte is in. The byte goes through the child first."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self) -> None:
        # Like many simulators, it stays when its input ends.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._child = subprocess.Popen(["sh", "-c", "cat; sleep 600"], **pipes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        reward = float(action == self._byte // 128)
        return self._observe(), reward, self._byte % 16 == 0, False, {}

    def close(self) -> None:
        with self._child:
            self._child.kill()

    def _observe(self) -> np.ndarray:
        self._child.stdin.write(self.np_random.bytes(1))
        (self._byte,) = self._child.stdout.read(1)
        return np.array([self._byte / 255], np.float32)
