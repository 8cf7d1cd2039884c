"""Environments that do to their process what real ones do. None needs torch."""

import argparse
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium

# The tabular agent writes network files, and starts without torch.
TABLE = {"agent": "tabular", "evaluation_episodes": 1, "num_envs": 2}
TABLE |= {"epochs": 1, "steps_per_epoch": 200, "test_length": 5}


class Coin(gymnasium.Env):
    """Shows a side, and pays for naming it. An episode has three throws."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.throws = 0
        return self.throw(), {}

    def step(self, action):
        reward = float(action == self.side)
        return self.throw(), reward, self.throws > 3, False, {}

    def throw(self):
        self.throws += 1
        self.side = int(self.np_random.integers(2))
        return self.side

    def close(self):
        with Path(os.environ.get("CLOSED", os.devnull)).open("a") as log:
            log.write("closed\n")


class Piped(Coin):
    """Each throw goes through a child process."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.child = subprocess.Popen(["cat"], **pipes)

    def throw(self):
        self.child.stdin.write(bytes([super().throw()]))
        return self.child.stdout.read(1)[0]

    def close(self):
        with self.child:
            self.child.kill()


class SavedPiped(Piped):
    """Even its state has to be asked of the child."""

    def get_state(self):
        self.child.stdin.write(bytes([self.side]))
        return self.child.stdout.read(1)[0], self.throws

    def set_state(self, state):
        self.side, self.throws = state


class Forked(Coin):
    def __init__(self):
        self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        self.child.start()

    def close(self):
        self.child.terminate()
        self.child.join()


class Deaf(Coin):
    """Puts back the default for Ctrl-C, as Qt programs do, and later presses it."""

    def __init__(self):
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def step(self, action):
        if signal.getsignal(signal.SIGINT) != signal.SIG_DFL and not Path("pressed").exists():
            Path("pressed").touch()
            signal.raise_signal(signal.SIGINT)
        return super().step(action)


class Mishap(Coin):
    """Its `at`-th step goes wrong, unless a file says that it has been mended."""

    def __init__(self, how, at=30, closing_seconds=0):
        self.how, self.steps_left, self.closing_seconds = how, at, closing_seconds

    def step(self, action):
        self.steps_left -= 1
        if self.steps_left == 0 and not Path("mended").exists():
            return getattr(self, self.how)()
        return super().step(action)

    def raises(self):
        raise RuntimeError("the simulator crashed")

    def dies(self):
        os._exit(3)

    def gives_nan(self):
        return 0, float("nan"), False, False, {}

    def hangs(self):
        from glueq.common import stopping

        stopping.REPORT_SECONDS["user"], stopping.STOP_STEP_SECONDS = 0.5, 0.5
        time.sleep(600)

    def close(self):
        time.sleep(self.closing_seconds)
        super().close()


class FailsToClose(Coin):
    def close(self):
        super().close()
        raise OSError("the port is stuck")


class Wanderer(Coin):
    """Reads its own options, and goes to where its assets are."""

    def __init__(self, assets):
        parser = argparse.ArgumentParser()
        parser.add_argument("--size", type=int, default=3)
        parser.parse_args()
        os.chdir(assets)

    def throw(self):
        assert Path("level.txt").exists()
        return super().throw()


class Configured(Coin):
    given = None

    def __init__(self, **given):
        Configured.given = given
