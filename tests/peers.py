"""The counting environment and agent of the RL-Glue transcripts, and transports to put them on."""

import concurrent.futures
import contextlib
import tempfile
from pathlib import Path

import numpy as np

from glueq.common.stopping import StopRequest
from glueq.glue.machine import Glue
from glueq.glue.messages import (
    Actions,
    AgentDescription,
    AgentReport,
    AgentSetup,
    Call,
    EnvironmentSetup,
    Task,
    TimeSteps,
)
from glueq.glue.roles import BatchAgent, BatchEnvironment
from glueq.glue.spaces import Discrete
from glueq.glue.zmq.hub import Hub
from glueq.glue.zmq.protocol import Goodbye
from glueq.glue.zmq.remote import RemoteAgent, RemoteEnvironment
from glueq.glue.zmq.server import serve
from glueq.glue.zmq.sockets import ANY_LOOPBACK_PORT, choose_endpoint


class Counter(BatchEnvironment):
    """Observes t, pays t/2, and ends at t = 3 + the copy's number."""

    def __init__(self):
        self.times, self.actions, self.cleanups = {}, [], 0

    def describe(self):
        return Task("gymnasium", "counter", Discrete(100), Discrete(100))

    def init(self, setup):
        return self.describe()

    def step(self, batch):
        for copy, call in zip(batch.copies, batch.calls, strict=True):
            self.times[copy] = 0 if call == Call.START else self.times[copy] + 1
        stepped = [
            c for c, call in zip(batch.copies, batch.calls, strict=True) if call == Call.STEP
        ]
        self.actions += zip(stepped, np.ravel(batch.actions.get("", [])).tolist(), strict=True)
        times, rows = [self.times[copy] for copy in batch.copies], len(batch.copies)
        return TimeSteps(
            {"": np.array(times)},
            [time / 2 for time in times],
            [int(self.times[copy] == 3 + copy) for copy in batch.copies],
            [False] * rows,
            [False] * rows,
            [int(call == Call.STEP) for call in batch.calls],
        )

    def message(self, text):
        return f"env:{text}"

    def cleanup(self):
        self.cleanups += 1


class Enumerator(BatchAgent):
    """Its k-th action is k, modulo 100."""

    def describe(self):
        return AgentDescription("enumerator")

    def init(self, setup):
        self.chosen, self.calls = 0, []
        return AgentReport()

    def step(self, batch):
        self.calls += zip(batch.copies, batch.calls, batch.rewards, strict=True)
        first, self.chosen = self.chosen, self.chosen + len(batch.acting_rows())
        return Actions({"": np.arange(first + 1, self.chosen + 1) % 100})

    def message(self, text):
        return f"agent:{text}"


def initialised(glue, copies=1):
    glue.environment.describe()
    task = glue.init_environment(EnvironmentSetup({}, 0, list(range(copies))))
    glue.init_agent(AgentSetup({}, 0, task, copies))
    return glue


@contextlib.contextmanager
def in_process(agent, environment):
    yield Glue(agent, environment)


@contextlib.contextmanager
def over_zeromq(agent, *environments, address=None, keys=""):
    """Each peer is served by a thread of its own, through a real socket."""
    roles = [("agent", agent), *(("environment", each) for each in environments)]
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(len(roles)) as threads,
    ):
        expected = {"agent": 1, "environment": len(environments)}
        address, keys = choose_endpoint(address, keys, Path(folder))
        hub = Hub(address, expected, StopRequest(), keys)
        try:
            for name, role in roles:
                threads.submit(
                    serve, name, lambda role=role: role, hub.address, StopRequest(), keys
                )
            hub.wait_for("agent"), hub.wait_for("environment")
            glue = Glue(RemoteAgent(hub), RemoteEnvironment(hub))
            glue.hub = hub
            yield glue
        finally:
            hub.close(Goodbye())


def over_loopback_tcp(agent, *environments):
    return over_zeromq(agent, *environments, address=ANY_LOOPBACK_PORT)
