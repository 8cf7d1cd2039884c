"""Classic clients for tests: bare sockets, the examples, and our own roles behind the protocol."""

import concurrent.futures
import contextlib
import os
import re
import socket
import struct
import sys

from glueq.common.stopping import StopRequest
from glueq.glue.classic.connection import LOOPBACK, Address, dial, serve
from glueq.glue.classic.exposed import ExposedAgent, ExposedEnvironment
from glueq.glue.classic.listener import Listener
from glueq.glue.classic.remote import ClassicAgent, ClassicEnvironment
from glueq.glue.machine import Glue
from glueq.glue.messages import AgentSetup, EnvironmentSetup

from support import ROOT, started

DATA = ROOT / "tests" / "data" / "rlglue"
EXAMPLES = ROOT / "examples" / "classic"
HELLOS = {"experiment": 1, "agent": 2, "environment": 3}
PYTHON = [sys.executable]


def spec(observations="INTS (0 9)", actions="INTS (0 3)", extra=""):
    return (
        f"VERSION RL-Glue-3.0 PROBLEMTYPE episodic DISCOUNTFACTOR 1 OBSERVATIONS {observations} "
        f"ACTIONS {actions} REWARDS (UNSPEC UNSPEC) EXTRA {extra}"
    )


# These build messages without our codec, so that they can be held against it.
def message(opcode, payload=b""):
    return struct.pack(">ii", opcode, len(payload)) + payload


def text(data):
    return struct.pack(">i", len(data)) + data


def ints(*values):
    return struct.pack(f">iii{len(values)}i", len(values), 0, 0, *values)


class Wire:
    """A client that does just what the test says."""

    def __init__(self, port, role=None):
        self.socket = socket.create_connection((LOOPBACK, port), timeout=60)
        self._incoming = self.socket.makefile("rb")
        if role:
            self.send(message(HELLOS[role]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def send(self, data):
        self.socket.sendall(data)

    def receive(self):
        """A whole message, or nothing at the end of the stream."""
        header = self._incoming.read(8)
        return header and header + self._incoming.read(struct.unpack(">ii", header)[1])

    def close(self):
        self._incoming.close()
        self.socket.close()


def announced_port(process):
    """The port that a command bound for --glue-port 0."""
    for line in process.stderr:
        if match := re.search(r"waiting for the classic .*:(\d+)$", line):
            return int(match[1])
    raise AssertionError(f"it exited with {process.wait()} before it listened")


@contextlib.contextmanager
def glue_process():
    with started("glue", "--glue-port=0") as process:
        process.port = announced_port(process)
        yield process


def dialling(port, *arguments, program=PYTHON, **variables):
    """A client's process, which finds the glue as the codecs do."""
    variables |= {"RLGLUE_HOST": LOOPBACK, "RLGLUE_PORT": str(port)}
    return started(*arguments, program=program, env=os.environ | variables)


def finish(process):
    """Its output, once it has ended well."""
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output


def answer_as(role, callee, port, after_reply=lambda: None):
    connection = dial(Address(LOOPBACK, port), role, StopRequest())
    with contextlib.closing(connection):
        serve(connection, role, callee, after_reply)


class _BareAgent(ExposedAgent):
    def initialise(self):
        task = self.glue.init_environment(EnvironmentSetup({}, 0, [0]))
        self.glue.init_agent(AgentSetup({}, 0, task, 1))


@contextlib.contextmanager
def over_classic_tcp(agent, environment):
    """A glue whose BatchAgent and BatchEnvironment are classic clients, each in a thread."""
    agent = _BareAgent(agent)
    environment = ExposedEnvironment(environment, lambda _: EnvironmentSetup({}, 0, [0]))
    roles = ("agent", "environment")
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        with Listener(Address(LOOPBACK, 0), roles, StopRequest()) as listener:
            port = listener.address.port
            clients = [
                threads.submit(answer_as, "agent", agent, port, agent.after_reply),
                threads.submit(answer_as, "environment", environment, port),
            ]
            joined = listener.wait_for_roles()
            yield Glue(ClassicAgent(joined["agent"]), ClassicEnvironment(joined["environment"]))
        for each in clients:
            each.result()
