"""The processor time that the experiment's process spends on a vector step of Atari's size.

The peers do nothing, so this bounds the steps a second that faster peers could reach.
"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from native_transport import IdleAgent, IdleEnvironment

from glueq.common.stopping import StopRequest
from glueq.glue import messages
from glueq.glue.machine import Glue
from glueq.glue.spaces import Box, Discrete
from glueq.glue.zmq.hub import Hub
from glueq.glue.zmq.protocol import Goodbye
from glueq.glue.zmq.remote import RemoteAgent, RemoteEnvironment
from glueq.glue.zmq.server import serve
from glueq.glue.zmq.sockets import private_endpoint

PROCESSES = 14
REPETITIONS, VECTOR_STEPS = 5, 200


class IdleAtari(IdleEnvironment):
    def describe(self) -> messages.Task:
        return messages.Task("atari", "idle", Box((84, 84), "uint8"), Discrete(6))

    def step(self, batch: messages.EnvironmentCalls) -> messages.TimeSteps:
        outcomes = super().step(batch)
        outcomes.observations = {"": np.zeros((len(batch.copies), 84, 84), np.uint8)}
        return outcomes


def serve_idle(role: messages.RoleName, address: str, keys: str) -> None:
    serve(role, IdleAgent if role == "agent" else IdleAtari, address, StopRequest(), keys)


def vector_step_seconds(glue: Glue, num_envs: int) -> float:
    began = time.thread_time()  # ZeroMQ's own thread has another core on a large machine
    for _ in range(VECTOR_STEPS):
        glue.advance(range(num_envs))
    return (time.thread_time() - began) / VECTOR_STEPS


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        expected: dict[messages.RoleName, int] = {"agent": 1, "environment": PROCESSES}
        address, keys = private_endpoint(Path(folder))
        hub = Hub(address, expected, StopRequest(), keys)
        for role in ("agent", *["environment"] * PROCESSES):
            spawn.Process(target=serve_idle, args=(role, hub.address, keys), daemon=True).start()
        glue = Glue(RemoteAgent(hub), RemoteEnvironment(hub))
        task = glue.init_environment(messages.EnvironmentSetup({}, 0, list(range(128))))
        glue.init_agent(messages.AgentSetup({}, 0, task, 128))
        for num_envs in (32, 64, 128):
            seconds = statistics.median(
                vector_step_seconds(glue, num_envs) for _ in range(REPETITIONS)
            )
            rate = num_envs / seconds
            print(f"{num_envs:3} envs {seconds * 1e6:6.0f} µs a vector step {rate:9,.0f} steps/s")
        hub.close(Goodbye())


if __name__ == "__main__":
    main()
