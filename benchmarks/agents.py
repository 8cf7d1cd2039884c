"""Training steps a second of PPO and DDPG, against Stable-Baselines3's on the same work.

Both get the same environments, layers, batches and updates for each step, one thread, and one
process. They take turns, and only the steps after a warm-up are timed.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import glueq


class Work(NamedTuple):
    warm_up_steps: int
    timed_steps: int
    settings: dict[str, Any]  # glueq's
    make_peer: Callable[[], Any]


def ppo_on_cartpole() -> Any:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env("CartPole-v1", 8, seed=0)
    return PPO("MlpPolicy", envs, n_steps=128, batch_size=64, n_epochs=10, device="cpu", seed=0)


def ppo_on_pong() -> Any:
    import ale_py
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8, seed=0), 4)
    return PPO("CnnPolicy", envs, n_steps=16, batch_size=128, n_epochs=4, device="cpu", seed=0)


def ddpg_on_pendulum() -> Any:
    import numpy as np
    from stable_baselines3 import DDPG
    from stable_baselines3.common.noise import NormalActionNoise

    return DDPG(
        "MlpPolicy",
        "Pendulum-v1",
        buffer_size=10_000,
        learning_starts=100,
        batch_size=64,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": [64, 64]},
        device="cpu",
        seed=0,
    )


_PPO = {"agent": "ppo", "num_envs": 8, "normalise_observations": False}
_DDPG = {"agent": "ddpg", "num_envs": 1, "normalise_observations": False, "rewards": "raw"}
WORKS = {
    "PPO on CartPole": Work(
        1024,
        4096,
        _PPO
        | {"env": "CartPole-v1", "layer": ["64 tanh"] * 2, "rewards": "raw"}
        | {"rollout_steps": 1024, "batch_size": 64, "rollout_passes": 10},
        ppo_on_cartpole,
    ),
    "PPO on Pong": Work(
        128,
        256,
        _PPO
        | {"rom": "pong", "network_type": "nature", "rewards": "clip"}
        | {"rollout_steps": 128, "batch_size": 128, "rollout_passes": 4},
        ppo_on_pong,
    ),
    "DDPG on Pendulum": Work(
        125,
        500,
        _DDPG
        | {"env": "Pendulum-v1", "layer": ["64 relu"] * 2, "max_history": 10_000, "n_step": 1}
        | {"replay_start_size": 100, "batch_size": 64, "update_frequency": 1},
        ddpg_on_pendulum,
    ),
}


class _Clock(glueq.Callback):
    def __init__(self) -> None:
        self.readings: list[float] = []

    def on_epoch_end(self, progress: Any, result: Any) -> None:
        self.readings.append(time.perf_counter())


def time_glueq(work: Work) -> float:
    """Steps a second. The first epoch is the warm-up."""
    clock, epoch_steps = _Clock(), work.warm_up_steps
    epochs = 1 + work.timed_steps // epoch_steps
    glueq.train(
        **work.settings,
        epochs=epochs,
        steps_per_epoch=epoch_steps,
        save_after=epochs,
        test_length=0,
        transport="in-process",
        device="cpu",
        threads=1,
        write="nothing",
        quiet=True,
        callbacks=clock,
    )
    return work.timed_steps / (clock.readings[-1] - clock.readings[0])


def time_peer(work: Work) -> float:
    import torch

    torch.set_num_threads(1)
    model = work.make_peer().learn(work.warm_up_steps)
    start = time.perf_counter()
    model.learn(work.timed_steps, reset_num_timesteps=False)
    return work.timed_steps / (time.perf_counter() - start)


def compare(repetitions: int = 3) -> dict[str, float]:
    """Prints a line for each work, and returns how many times as fast glueq is on each."""
    ratios = {}
    for name, work in WORKS.items():
        rates = [(time_glueq(work), time_peer(work)) for _ in range(repetitions)]
        ours, theirs = map(statistics.median, zip(*rates, strict=True))
        ratios[name] = ours / theirs
        print(
            f"{name:<18} glueq {ours:7,.0f} steps/s   Stable-Baselines3 {theirs:7,.0f}   "
            f"{ratios[name]:.2f} times",
            flush=True,
        )
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=3)
    compare(parser.parse_args().repetitions)
