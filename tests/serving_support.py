"""Small networks of every kind, and a policy server on a thread of the test's own process."""

import contextlib
import dataclasses
import functools
import tempfile
import threading
from pathlib import Path

import numpy as np
import zmq
from gymnasium import spaces

from glueq.agent.config import ComputeSettings
from glueq.agent.deploy.config import ServerSettings
from glueq.agent.deploy.server import Server
from glueq.cli.deploy import Source
from glueq.common.notices import deferred_notices
from glueq.common.stopping import StopRequest
from glueq.glue.zmq.policy_hub import listening
from glueq.glue.zmq.protocol import Codec
from glueq.glue.zmq.sockets import ANY_LOOPBACK_PORT

import old_pickles
from support import ROOT, logged, train_in_process
from user_environments import QUICK, Masked, Sampled, Walk, spec

MODULE = f"{ROOT}/tests/user_networks.py:Wide"

_PARTS = spaces.Dict(
    camera=spaces.Box(0, 255, (101, 110, 3), np.uint8),
    grid=spaces.Box(0, 1, (2, 6, 6), np.float32),
    body=spaces.Tuple([spaces.Box(-50, 50, (2, 2), np.float64), spaces.Discrete(3, start=5)]),
    flags=spaces.MultiDiscrete([2, 3], start=[-1, 2]),
)
_MIXED_ACTIONS = spaces.Dict(
    keys=spaces.MultiDiscrete([2, 3], start=[1, 0]),
    arm=spaces.Tuple([spaces.Box(-1, 3, (2,), np.float32), spaces.Discrete(4)]),
)
_TORQUES = spaces.Box(np.float32([-2, 0]), np.float32([2, 10]))
_PPO = {"agent": "ppo", "rollout_steps": 8}

# By name: the environment, or a `Sampled` one's spaces, and the settings.
KINDS = {
    "stacked": (spec("Walk"), {"phi_length": 3}),
    "masked": (spec("Masked"), {"action_input": True, "layer": ["8 elu", "8 tanh bias=none"]}),
    "parts": (
        (_PARTS, spaces.MultiDiscrete([2, 2])),
        {"atoms": 11, "noisy": 0.5, "dueling": True, "phi_length": 2, "layer": ["8"]}
        | {"normalise_observations": True, "network_type": "fast"},
    ),
    "module": (spec("Walk"), {"network_module": MODULE, "phi_length": 2}),
    "ppo": ((spaces.Discrete(5), _MIXED_ACTIONS), _PPO),
    "masked ppo": (spec("Masked"), _PPO),
    "ddpg": ((Walk.observation_space, _TORQUES), {"agent": "ddpg"}),
    "sac": (
        (Walk.observation_space, _TORQUES),
        {"agent": "ddpg", "soft_actor": True, "replay_start_size": 10, "batch_size": 4},
    ),
    "table": (
        (spaces.MultiDiscrete([2, 3], start=[4, 0]), spaces.Discrete(3)),
        {"agent": "tabular", "memory_length": 2, "evaluation_episodes": 1},
    ),
}
_SCHEDULE = ("epochs", "steps_per_epoch", "test_length", "num_envs", "test_envs", "threads")
_FOLDER = tempfile.TemporaryDirectory()


def environment_of(kind):
    env = KINDS[kind][0]
    return Sampled(*env) if isinstance(env, tuple) else Masked() if "Masked" in env else Walk()


@functools.cache
def trained(kind, seed=0):
    """A run folder, which tests share and must not change."""
    env, settings = KINDS[kind]
    common = {name: QUICK[name] for name in _SCHEDULE} if "agent" in settings else QUICK
    env = functools.partial(Sampled, *env) if isinstance(env, tuple) else env
    folder = Path(_FOLDER.name, f"{kind}-{seed}")
    return train_in_process(env=env, run_dir=folder, seed=seed, **common | settings).path


def old_file(path):
    """One of deep_q_rl's, which reads screens and RAM."""
    make = old_pickles.Builder()
    screen = make.convolution(old_pickles.CUDNN, make.input(4, 84, 84), 4, 8, 8)
    both = old_pickles.joined(make.dense(screen, 8), make.input(128))
    Path(path).write_bytes(old_pickles.dumps(old_pickles.learner(make.output(both, 6))))
    return path


@dataclasses.dataclass
class Serving:
    address: str
    notices: list[str]
    server: Server

    def histories(self):
        state = self.server.policy._player.get_state()
        return max(map(len, state.values()))


@contextlib.contextmanager
def serving(network, **flags):
    flags = {"network": network, "address": ANY_LOOPBACK_PORT, "device": "cpu"} | flags
    settings, notices, stop = ServerSettings.take_from(flags), [], StopRequest()
    with deferred_notices() as said:
        source, _ = Source.open(flags)
    notices += [each.getMessage() for each in said]
    module, hardware = source.settings.network_module, ComputeSettings.take_from(flags)
    with logged(notices):
        server = Server(source.path, source.read, module, settings, hardware)
    with listening(settings.address, settings.keys) as socket, logged(notices):
        socket.rcvtimeo = 10  # so that it stops at once
        address = socket.last_endpoint.decode()
        thread = threading.Thread(target=server.run, args=(socket, stop))
        thread.start()
        try:
            yield Serving(address, notices, server)
            assert thread.is_alive()
        finally:
            stop.request("TERM")
            thread.join()


class RawClient:
    """It speaks the wire format itself, and so can break its rules."""

    def __init__(self, address, greets=True):
        self.codec = Codec()
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 30_000
        self.socket.connect(address)
        if greets:
            self.send("hello", {"version": 1, "role": "client"})
            self.welcome = self.receive()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, name, body=None):
        self.socket.send_multipart(self.codec.encode(name, body))

    def receive(self):
        while True:
            frames = self.socket.recv_multipart()
            name, body = self.codec.open(frames)
            if name != "ping":
                return name, self.codec.decode(body, frames, object)
