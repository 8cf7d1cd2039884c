"""Peers that speak the released protocol, written from its page without glueq's own codec."""

import concurrent.futures
import contextlib

import msgspec
import numpy as np
import pytest
import zmq

from glueq.common.stopping import StopRequest
from glueq.glue.machine import Glue
from glueq.glue.zmq.hub import Hub
from glueq.glue.zmq.protocol import Goodbye
from glueq.glue.zmq.remote import RemoteAgent, RemoteEnvironment
from glueq.glue.zmq.server import serve

from peers import Counter, Enumerator, initialised

SPACE = {"type": "discrete", "count": 100, "first": 0}
TASK = {"kind": "gymnasium", "name": "counter", "observations": SPACE, "actions": SPACE}


class EnvironmentCalls(msgspec.Struct, forbid_unknown_fields=True):
    copies: list[int]
    calls: list[int]
    actions: dict


class TimeSteps(msgspec.Struct, forbid_unknown_fields=True):
    observations: dict
    rewards: list[float]
    terminal: list[int]
    truncated: list[bool]
    life_lost: list[bool]
    frames: list[int]
    info: dict = {}


class AgentCalls(msgspec.Struct, forbid_unknown_fields=True):
    copies: list[int]
    calls: list[int]
    observations: dict
    rewards: list[float]
    life_lost: list[bool]
    info: dict = {}


def encode(name, body):
    frames = []

    def set_aside(array):
        frames.append(array.tobytes())
        return msgspec.msgpack.Ext(1, msgspec.msgpack.encode([array.dtype.str, array.shape]))

    return [msgspec.msgpack.encode([name, body], enc_hook=set_aside), *frames]


def decode(header, *frames):
    unused = iter(frames)

    def take(code, description):
        dtype, shape = msgspec.msgpack.decode(description)
        return np.frombuffer(next(unused), dtype).reshape(shape)

    return msgspec.msgpack.decode(header, ext_hook=take)


def released_environment():
    times = {}

    def step(body):
        batch = msgspec.convert(body, EnvironmentCalls)
        assert len(batch.actions.get("", ())) == sum(batch.calls)
        for env_id, call in zip(batch.copies, batch.calls, strict=True):
            times[env_id] = times[env_id] + 1 if call else 0
        now, no = [times[env_id] for env_id in batch.copies], [False] * len(batch.copies)
        terminal = [int(times[env_id] == 3 + env_id) for env_id in batch.copies]
        return TimeSteps({"": np.array(now)}, [t / 2 for t in now], terminal, no, no, batch.calls)

    return {"describe": lambda _: TASK, "init": lambda _: TASK, "step": step}


def released_agent(heard):
    def step(body):
        batch, first = msgspec.convert(body, AgentCalls), sum(call <= 1 for _, call, _ in heard)
        heard.extend(zip(batch.copies, batch.calls, batch.rewards, strict=True))
        acting = sum(call <= 1 for call in batch.calls)
        return {"actions": {"": np.arange(first + 1, first + acting + 1) % 100}}

    return {"init": lambda _: {}, "step": step}


def answer_as(role, calls, address):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(address)
        socket.send_multipart(encode("hello", {"version": 1, "role": role}))
        while (message := decode(*socket.recv_multipart()))[0] != "goodbye":
            if message[0] not in ("welcome", "ping"):
                socket.send_multipart(encode(message[0], calls[message[0]](message[1])))


def episodes_of(glue):
    initialised(glue, 3)
    return [episode for _ in range(12) for episode in glue.advance(range(3)).finished]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_released_agent_and_environment_play_under_this_glue(processes):
    own_agent, heard = Enumerator(), []
    expected = episodes_of(Glue(own_agent, Counter()))
    hub = Hub("ipc://glue", {"agent": 1, "environment": processes}, StopRequest())
    with concurrent.futures.ThreadPoolExecutor(3) as threads, contextlib.ExitStack() as resources:
        resources.callback(hub.close, Goodbye())
        threads.submit(answer_as, "agent", released_agent(heard), hub.address)
        for _ in range(processes):
            threads.submit(answer_as, "environment", released_environment(), hub.address)
        assert episodes_of(Glue(RemoteAgent(hub), RemoteEnvironment(hub))) == expected
    assert len(expected) == 7
    assert heard == own_agent.calls


def test_this_environment_answers_a_released_glue_with_lists():
    with (
        concurrent.futures.ThreadPoolExecutor(1) as threads,
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as socket,
    ):
        socket.linger, socket.rcvtimeo = 1000, 60_000
        socket.bind("ipc://glue")
        threads.submit(serve, "environment", Counter, "ipc://glue", StopRequest())
        peer, hello = socket.recv_multipart()
        socket.send_multipart([peer, *encode("step", EnvironmentCalls([0, 1], [0, 0], {}))])
        socket.send_multipart([peer, *encode("goodbye", {})])
        name, body = decode(*socket.recv_multipart()[1:])
    assert decode(hello) == ["hello", {"version": 1, "role": "environment"}]
    reply = msgspec.convert(body, TimeSteps)
    assert (name, reply.observations[""].tolist()) == ("step", [0, 0])
    assert (reply.rewards, reply.terminal, reply.truncated) == ([0, 0], [0, 0], [False, False])
