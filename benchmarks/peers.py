"""The same jobs done by other libraries, and the floors for jobs that no library does.

Imports are inside the functions, because they are part of each job's start-up time. A library is
`stable_baselines3` or `sbx`, and its model is built from glueq's settings, so the work is the same.
"""

import collections
import contextlib
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import contestants
from contest import Clock

PONG_ONNX = "pong.onnx"
# For each sample of an update: two forward passes of Nature's network and a backward one of twice
# the size, less the images' gradient.
_NATURE_MULTIPLY_ADDS = 4 * (3_276_800 + 2_654_208 + 1_806_336 + 1_605_632 + 3_072) - 3_276_800


def train(
    clock: Clock, library: str, warm_up_steps: int, period_steps: int, **settings: Any
) -> None:
    model = _model(library, settings)
    clock.warm_up_steps, clock.period_steps = warm_up_steps, period_steps
    with contextlib.closing(model.env):
        model.learn(10**9, lambda *_: clock.tick(model.n_envs) or True)


def update(clock: Clock, library: str, **settings: Any) -> None:
    model = _model(library, settings | {"replay_start_size": 512}).learn(512)
    clock.warm_up_steps = 4
    while True:
        model.train(gradient_steps=1, batch_size=model.batch_size)
        clock.tick()


def store_run(clock: Clock, folder: str, steps: int, **settings: Any) -> None:
    model = _model("stable_baselines3", settings).learn(steps)
    model.save(Path(folder, "model"))
    model.save_replay_buffer(Path(folder, "replay"))
    clock.tick()


def resume(clock: Clock, folder: str, **settings: Any) -> None:
    from stable_baselines3 import DQN

    model = DQN.load(Path(folder, "model"), _environments(settings), "cpu")
    model.load_replay_buffer(Path(folder, "replay"))
    model.learn(10**9, lambda *_: clock.tick() or True, reset_num_timesteps=False)


def _environments(settings: dict[str, Any]) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

    if "env" in settings:
        return make_vec_env(settings["env"], settings["num_envs"], seed=0)
    _silence_the_emulator()
    kind = DummyVecEnv if settings["device"] == "cpu" else SubprocVecEnv
    name = f"ale_py:{settings['rom'].title()}NoFrameskip-v4"
    return VecFrameStack(make_atari_env(name, settings["num_envs"], seed=0, vec_env_cls=kind), 4)


def _model(library: str, settings: dict[str, Any]) -> Any:
    import numpy as np
    import torch
    from stable_baselines3.common.noise import NormalActionNoise

    if settings.get("threads"):
        torch.set_num_threads(settings["threads"])
    envs, agent = _environments(settings), settings["agent"]
    # Their activations are glueq's in every row: tanh for PPO on vectors, and else ReLU.
    units = [int(layer.split()[0]) for layer in settings.get("layer", [])]
    keywords = {"policy_kwargs": {"net_arch": units}} if units else {}
    keywords |= {name: settings[name] for name in ("batch_size", "learning_rate", "device")}
    if agent == "ppo":
        keywords["n_steps"] = settings["rollout_steps"] // envs.num_envs
        keywords["n_epochs"] = settings["rollout_passes"]
    else:
        keywords["buffer_size"] = settings["max_history"]
        keywords["learning_starts"] = settings["replay_start_size"]
        keywords["train_freq"] = max(settings["update_frequency"] // envs.num_envs, 1)
        keywords["gradient_steps"] = max(envs.num_envs // settings["update_frequency"], 1)
    if agent == "dqn":
        keywords["target_update_interval"] = settings["freeze_interval"]
        keywords["exploration_initial_eps"] = settings["epsilon_start"]
        keywords["exploration_final_eps"] = settings["epsilon_start"]
    if agent == "ddpg":
        zeros = np.zeros(envs.action_space.shape)
        keywords["action_noise"] = NormalActionNoise(zeros, zeros + settings["noise_scale"])
        keywords["tau"] = settings["target_tau"]
    name = "TD3" if settings.get("twin_critics") else agent.upper()
    policy = "MlpPolicy" if "env" in settings else "CnnPolicy"
    return getattr(importlib.import_module(library), name)(policy, envs, seed=0, **keywords)


def q_table(clock: Clock, env: str) -> None:
    """Q-learning in a plain loop over one environment."""
    import gymnasium
    import numpy as np

    game, random = gymnasium.make(env), np.random.default_rng(0)
    table = np.zeros((game.observation_space.n, game.action_space.n))
    state, _ = game.reset(seed=0)
    clock.period_steps = 256
    while True:
        explores = random.random() < 0.1
        action = int(random.integers(table.shape[1]) if explores else table[state].argmax())
        following, reward, terminated, truncated, _ = game.step(action)
        target = reward if terminated else reward + 0.95 * table[following].max()
        table[state, action] += 0.1 * (target - table[state, action])
        state = game.reset()[0] if terminated or truncated else following
        clock.tick()


def emulator(clock: Clock) -> None:
    """Random play of Pong, with pooling and resizing."""
    for _ in contestants.random_play(contestants.make_env("pong")):
        clock.tick()


def arithmetic(clock: Clock, batch_size: int) -> None:
    """Large matrix products with as many multiply-adds as an update of Nature's network has."""
    import torch

    weights = torch.rand(1024, 1024)
    inputs = torch.rand(batch_size * _NATURE_MULTIPLY_ADDS // weights.numel(), 1024)
    while True:
        if torch.backends.mkldnn.is_available():
            # torch's own choice for fp32, MKL, has half the speed on AMD's processors.
            torch.ops.mkldnn._linear_pointwise(inputs, weights, None, "none", [], "")
        else:
            inputs @ weights
        clock.tick()


def relay(clock: Clock, num_envs: int) -> None:
    """Pass 16 bytes an environment to one process and then to another, as a vector step does."""
    with _connected("echo", 1) as (agent,), _connected("echo", 1) as (environment,):
        clock.warm_up_steps, clock.period_steps = 64, 16 * num_envs
        while True:
            agent(bytes(16 * num_envs))
            environment(bytes(16 * num_envs))
            clock.tick(num_envs)


def act(clock: Clock, env: str, graph: str) -> None:
    policy = _OnnxPolicy(graph)
    contestants.keep_acting(clock, env, lambda observation: policy({0: observation})[0])


def serve(clock: Clock, clients: int) -> None:
    """onnxruntime behind a bare ZeroMQ socket, which answers all waiting requests in one batch."""
    with _connected("policy", clients) as crowd:
        contestants.keep_asking(clock, crowd)


def play(clock: Clock, games: int, steps: int, record: bool = False) -> None:
    """onnxruntime plays Pong in Gymnasium, for this many steps of each game."""
    import gymnasium
    import numpy as np

    _silence_the_emulator()
    envs = [
        gymnasium.wrappers.AtariPreprocessing(gymnasium.make("PongNoFrameskip-v4"))
        for _ in range(games)
    ]
    policy, recorded = _OnnxPolicy(PONG_ONNX), []
    frames = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    for _ in range(steps):
        actions = policy(dict(enumerate(frames)))
        outcomes = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        if record:
            recorded.append((frames, actions, [outcome[1] for outcome in outcomes]))
        frames = [outcome[0] for outcome in outcomes]
    if record:
        np.savez_compressed("play.npz", *zip(*recorded, strict=True))
    clock.tick()


def export(clock: Clock) -> None:
    """torch's own exporter, on the same network."""
    import torch

    import glueq

    example = torch.zeros(3, 4, 84, 84, dtype=torch.uint8)
    module = glueq.load_module("pong")
    torch.onnx.export(module, (example,), "plain.onnx", dynamic_shapes=[{0: "batch"}])
    clock.tick()


def report(clock: Clock, folder: str) -> None:
    """pandas reads the logs, and matplotlib draws one figure of them."""
    import pandas
    from matplotlib.figure import Figure

    figure = Figure()
    axes = figure.subplots()
    for path in Path(folder).rglob("*.csv"):
        axes.plot(pandas.read_csv(path)["step"])
    figure.savefig("figure.svg")
    clock.tick()


def _silence_the_emulator() -> None:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class _OnnxPolicy:
    """Greedy actions from a file of `glueq export`, with a history of frames for each player."""

    def __init__(self, graph: str) -> None:
        import numpy
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # by default it ignores the cores that it is pinned to
        self._session, self._array = onnxruntime.InferenceSession(graph, options), numpy.array
        self._length = int(
            self._session.get_modelmeta().custom_metadata_map["glueq.history_frames"]
        )
        self._histories: dict[Any, collections.deque[Any]] = {}

    def __call__(self, observations: dict[Any, Any]) -> Any:
        states = list(observations.values())
        if self._length > 1:
            states = list(itertools.starmap(self._stack, observations.items()))
        return self._session.run(None, {"observation": self._array(states)})[0].argmax(axis=1)

    def _stack(self, player: Any, frame: Any) -> list[Any]:
        if player not in self._histories:
            self._histories[player] = collections.deque([frame] * self._length, self._length)
        self._histories[player].append(frame)
        return list(self._histories[player])


@contextlib.contextmanager
def _connected(service: str, clients: int) -> Iterator[list[Callable[[Any], bytes]]]:
    """Start `_answer` in a process, and give functions that each ask it over their own socket."""
    import zmq

    def client() -> Callable[[Any], bytes]:
        socket = context.socket(zmq.DEALER)
        socket.connect(address)
        return lambda request: socket.send(request) or socket.recv()

    with contestants.server([sys.executable, __file__, service]) as address:
        context = zmq.Context.instance()
        yield [client() for _ in range(clients)]


def _answer(service: str) -> None:
    import numpy as np
    import zmq

    policy = _OnnxPolicy(PONG_ONNX) if service == "policy" else None
    socket = zmq.Context.instance().socket(zmq.ROUTER)
    socket.bind(address := f"ipc://{os.getpid()}.socket")
    print(address, flush=True)
    while policy is None:
        socket.send_multipart(socket.recv_multipart())
    while True:
        frames = {}
        while not frames or socket.poll(0):
            sender, frame = socket.recv_multipart()
            frames[sender] = np.frombuffer(frame, np.uint8).reshape(84, 84)
        for sender, action in zip(frames, policy(frames), strict=True):
            socket.send_multipart([sender, bytes([action])])


if __name__ == "__main__":
    _answer(sys.argv[1])
