"""Steps a second through the glue with peers that do nothing, against a bare pyzmq relay.

The relay passes 16 bytes to one process and then to another, as a step does, and nothing more.
"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zmq

from glueq.common.stopping import StopRequest
from glueq.glue import messages
from glueq.glue.machine import Glue
from glueq.glue.roles import BatchAgent, BatchEnvironment
from glueq.glue.spaces import Box, Discrete
from glueq.glue.zmq.hub import Hub
from glueq.glue.zmq.protocol import Goodbye
from glueq.glue.zmq.remote import RemoteAgent, RemoteEnvironment
from glueq.glue.zmq.server import serve
from glueq.glue.zmq.sockets import private_endpoint

REPETITIONS = 7
TIMED_SECONDS = 0.5


class IdleEnvironment(BatchEnvironment):
    def describe(self) -> messages.Task:
        return messages.Task("gymnasium", "idle", Box((4,), "float32"), Discrete(2))

    def init(self, setup: messages.EnvironmentSetup) -> messages.Task:
        return self.describe()

    def step(self, batch: messages.EnvironmentCalls) -> messages.TimeSteps:
        rows = len(batch.copies)
        observations, no = {"": np.zeros((rows, 4), np.float32)}, np.zeros(rows, bool)
        return messages.TimeSteps(observations, np.zeros(rows), no, no, no, np.ones(rows, np.int64))


class IdleAgent(BatchAgent):
    def describe(self) -> messages.AgentDescription:
        return messages.AgentDescription("idle")

    def init(self, setup: messages.AgentSetup) -> messages.AgentReport:
        return messages.AgentReport()

    def step(self, batch: messages.AgentCalls) -> messages.Actions:
        return messages.Actions({"": np.zeros(len(batch.copies), np.int64)})


def serve_idle(role: messages.RoleName, address: str, keys: str) -> None:
    serve(role, IdleAgent if role == "agent" else IdleEnvironment, address, StopRequest(), keys)


def echo(address: str) -> None:
    socket = zmq.Context().socket(zmq.PAIR)
    socket.connect(address)
    while True:
        socket.send(socket.recv())


def calls_a_second(call: Callable[[], object]) -> float:
    calls, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < TIMED_SECONDS:
        call()
        calls += 1
    return calls / seconds


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        address, keys = private_endpoint(Path(folder))
        hub = Hub(address, {"agent": 1, "environment": 1}, StopRequest(), keys)
        ends = [zmq.Context.instance().socket(zmq.PAIR) for _ in range(2)]
        for role, end in zip(("agent", "environment"), ends, strict=True):
            end.bind(f"ipc://{folder}/{role}")
            spawn.Process(target=echo, args=(end.last_endpoint.decode(),), daemon=True).start()
            spawn.Process(target=serve_idle, args=(role, hub.address, keys), daemon=True).start()
        glue = Glue(RemoteAgent(hub), RemoteEnvironment(hub))
        task = glue.init_environment(messages.EnvironmentSetup({}, 0, list(range(32))))
        glue.init_agent(messages.AgentSetup({}, 0, task, 32))

        def relay() -> None:
            for end in ends:
                end.send(bytes(16))
                end.recv()

        relay()
        repetitions = [
            (
                calls_a_second(relay),
                calls_a_second(lambda: glue.advance([0])),
                32 * calls_a_second(lambda: glue.advance(range(32))),
            )
            for _ in range(REPETITIONS)
        ]
        hub.close(Goodbye())

    rates = [statistics.median(column) for column in zip(*repetitions, strict=True)]
    for name, rate in zip(("bare relay", "glue, 1 env", "glue, 32 envs"), rates, strict=True):
        print(f"{name:<17}{rate:9,.0f} steps/s  {rate / rates[0]:.2f} of the relay's")


if __name__ == "__main__":
    main()
