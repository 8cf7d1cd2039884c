"""The same work for everyone: Pong, Nature's network, Adam, and a batch of 32 every 4 steps.

Imports are inside the functions, because they are part of each one's start-up time.
"""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from contest import Clock, usable_cores

STEPS_PER_UPDATE = 4
RANDOM_STEPS = 256
SETTINGS = {
    "preset": "dqn",
    "rom": "pong",
    "replay_start_size": RANDOM_STEPS,
    "max_history": 50_000,
    "epsilon_start": 0.1,
    "epsilon_decay": 0,
    "test_length": 0,
}
# The bare loops and in-process runs get what the glueq command gives its agent.
VARIABLES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "OPENBLAS_NUM_THREADS": "1"}


def glueq_training(clock: Clock, cores: int = 0, **settings: Any) -> None:
    """On at most this many cores, or all of them."""
    if cores:
        os.sched_setaffinity(0, usable_cores()[:cores])
    import glueq

    class Ticker(glueq.Callback):
        def on_step(self, progress: Any, step: Any) -> None:
            clock.tick()

    settings = SETTINGS | settings
    clock.warm_up_steps = settings["replay_start_size"] + 4 * settings.get("num_envs", 16)
    glueq.train(**settings, write="nothing", quiet=True, callbacks=[Ticker()])


def glueq_by_part(clock: Clock, **settings: Any) -> None:
    """In one process and one thread, so that the parts add up. It notes the seconds in each."""
    from glueq.agent.backends import eager
    from glueq.agent.dqn.agent import QAgent
    from glueq.agent.replay.frame_buffer import FrameBuffer
    from glueq.agent.replay.samplers import UniformSampler
    from glueq.environment.atari import Atari

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = method(*arguments)
            if "part: updates" in clock.notes or name == "updates":  # from when learning begins
                key = f"part: {name}"
                clock.notes[key] = clock.notes.get(key, 0.0) + time.perf_counter() - began
            return result

        return run

    for name, owner, method in [
        ("updates", eager, "train"),
        ("emulator", Atari, "step"),
        ("acting", QAgent, "step"),
        ("sampling", UniformSampler, "draw"),
        ("sampling", FrameBuffer, "transitions"),
        ("storing", FrameBuffer, "append"),
    ]:
        setattr(owner, method, timed(name, getattr(owner, method)))
    glueq_training(clock, transport="in-process", threads=1, **settings)


def peer_training(clock: Clock, num_envs: int, threads: int, device: str) -> None:
    import ale_py
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    torch.set_num_threads(threads)
    kind = SubprocVecEnv if device != "cpu" and num_envs > 1 else DummyVecEnv
    envs = make_atari_env("ale_py:PongNoFrameskip-v4", num_envs, seed=0, vec_env_cls=kind)
    model = DQN(
        "CnnPolicy",
        VecFrameStack(envs, 4),
        buffer_size=SETTINGS["max_history"],
        learning_starts=RANDOM_STEPS,
        batch_size=32,
        train_freq=max(STEPS_PER_UPDATE // num_envs, 1),  # it counts vector steps
        gradient_steps=max(num_envs // STEPS_PER_UPDATE, 1),
        target_update_interval=4000,
        exploration_initial_eps=0.1,
        exploration_final_eps=0.1,
        device=device,
    )
    clock.warm_up_steps = RANDOM_STEPS + 4 * max(num_envs, 8)
    try:
        model.learn(10**9, lambda *_: clock.tick(num_envs) or True)
    finally:
        envs.close()


def bare_updates(clock: Clock, screens: Any, **hardware: Any) -> None:
    """glueq's update, on batches of a game's real screens that lie ready."""
    import numpy as np

    update, transitions, settings, network = _learner(hardware)
    random, ones = np.random.default_rng(0), np.ones(32, np.float32)
    batches = []
    for _ in range(8):
        starts = random.integers(990, size=(2, 32))
        now, later = ([screens[each + np.arange(4)[:, None]].swapaxes(0, 1)] for each in starts)
        batches.append(transitions(now, random.integers(6, size=32), ones, ones / 2, later))
    compute, steps = network.compute, settings["update_frequency"]
    kernels = compute.native_kernels() if compute.is_native else None
    dense_count, clock.warm_up_steps = _multiply_adds(network.architecture), 10 * steps
    with compute.applied():
        for updates, batch in enumerate(itertools.cycle(batches), 1):
            update(batch)
            done = kernels.multiply_adds / updates if kernels else dense_count
            clock.notes["FLOP a step"] = 2 * done / steps
            clock.tick(steps)


def screens_of(rom: str) -> Any:
    """A thousand, from random play."""
    import numpy as np

    return np.array(list(itertools.islice(_random_play(rom), 1000)))


def _multiply_adds(architecture: Any) -> int:
    """Two forward passes and a backward one of twice the size, less the images' gradient."""
    first = architecture.layers()[0]
    return 32 * (4 * architecture.multiplications() - first.multiplications)


def bare_arithmetic(clock: Clock, device: str) -> None:
    """Large matrix products on every core, in glueq's precision. It counts GFLOP, not steps."""
    import torch

    side = 1024 if device == "cpu" else 8192
    matrix = torch.rand(side, side, device=device).to(
        _learner({"device": device})[-1].compute.dtype
    )
    torch.set_num_threads(len(usable_cores()))
    while True:
        if device == "cpu" and torch.backends.mkldnn.is_available():
            # torch's own choice for fp32, MKL, has half the speed on AMD's processors.
            product = torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")
        else:
            product = matrix @ matrix
        product[0, 0].item()
        clock.tick(2 * side**3 / 1e9)


def bare_emulator(clock: Clock) -> None:
    """One core's worth, with pooling and resizing."""
    for _ in _random_play("pong"):
        clock.tick()


def _random_play(rom: str) -> Iterator[Any]:
    """Its screens, for ever."""
    import numpy as np

    from glueq.environment.atari import AtariGame
    from glueq.environment.roms import find_rom
    from glueq.environment.settings import AtariSettings

    random = np.random.default_rng(0)
    game = AtariGame(find_rom(rom), AtariSettings(), random)
    while True:
        game.start()
        actions = len(game.action_codes)
        while not (outcome := game.step({"": random.integers(actions, size=())})).terminal:
            yield outcome.observation[""]


def _learner(hardware: dict[str, Any]) -> tuple[Any, ...]:
    """A function that does one update, the type of its argument, the settings and the network."""
    from glueq.agent.backends import eager
    from glueq.agent.batch import Batch
    from glueq.agent.dqn.agent import QAgent
    from glueq.config.resolve import preset_values
    from glueq.glue.messages import AgentSetup, Task
    from glueq.glue.spaces import FRAME_SPACE, Discrete

    settings = preset_values("dqn") | hardware | {"max_history": 2, "replay_start_size": 0}
    agent = QAgent(owns_torch=False)
    agent.init(AgentSetup(settings, 0, Task("atari", "", FRAME_SPACE, Discrete(6)), 1))
    update = functools.partial(eager.train, agent.learner)
    return update, Batch, settings, agent.learner.network
