"""The native transport when peers misbehave."""

import contextlib
import signal
import socket
import stat
import sys
import threading
import time

import pytest
import zmq

from glueq.common.errors import BadInputError, PeerLostError, ProtocolError, RoleFailedError
from glueq.common.stopping import StopRequest
from glueq.glue.zmq import hub as hub_module
from glueq.glue.zmq import sockets
from glueq.glue.zmq.hub import Hub
from glueq.glue.zmq.protocol import VERSION, Codec, Goodbye, Hello
from glueq.glue.zmq.remote import RemoteAgent

from peers import Counter, Enumerator, initialised, over_loopback_tcp, over_zeromq
from support import ROOT, started


@contextlib.contextmanager
def dealer(address):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger, peer.rcvtimeo = 0, 20_000
        peer.connect(address)
        yield peer


@contextlib.contextmanager
def hub_with_a_scripted_agent():
    hub = Hub(sockets.ANY_LOOPBACK_PORT, {"agent": 1}, StopRequest())
    try:
        with dealer(hub.address) as peer:
            peer.send_multipart(Codec().encode("hello", Hello(VERSION, "agent")))
            hub.wait_for("agent")
            yield RemoteAgent(hub), peer
    finally:
        hub.close(Goodbye())


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([b"GET / HTTP/1.1"], "malformed header"),
        (Codec().encode("step"), "in place of a hello"),
        (Codec().encode("hello", Hello(99, "agent")), "version 1, not 99"),
        (Codec().encode("hello", Hello(VERSION, "agent")), "no further agent"),
    ],
)
def test_a_stranger_is_told_why_not_and_the_run_goes_on(frames, reason):
    with over_loopback_tcp(Enumerator(), Counter()) as glue, dealer(glue.hub.address) as stranger:
        initialised(glue)
        stranger.send_multipart(frames)
        while not stranger.poll(10):
            assert glue.episode() == 1
        assert reason.encode() in stranger.recv()
        assert glue.episode() == 1


@pytest.mark.skipif(not zmq.has("ipc"), reason="no ipc sockets")
def test_an_ipc_address_never_replaces_a_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(BadInputError, match="a file has that name"):
        Hub("ipc://notes", {"agent": 1}, StopRequest())
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_silent_connection_blocks_nobody():
    with over_loopback_tcp(Enumerator(), Counter()) as glue:
        port = int(glue.hub.address.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)):
            assert initialised(glue).episode() == 1


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (Codec().encode("step", {}), "answered message with the reply to 'step'"),
        (Codec().encode("message", 7), "answered message with a malformed body"),
        ([b"\x92\xa7mess"], "sent a malformed header"),
    ],
)
def test_a_wrong_reply_names_the_peer(frames, words):
    with hub_with_a_scripted_agent() as (agent, peer):
        peer.send_multipart(frames)
        with pytest.raises(ProtocolError, match=f"the agent {words}"):
            agent.message("hello")


def test_an_oversized_frame_drops_the_peer(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_FRAME_BYTES", 1000)
    with hub_with_a_scripted_agent() as (agent, peer):
        peer.send(bytes(1001))
        with pytest.raises(PeerLostError, match=r"the agent is gone.*frame of over"):
            agent.message("hello")


def test_an_unknown_call_gets_an_error_reply_and_the_role_lives():
    with over_zeromq(Enumerator(), Counter()) as glue:
        (peer,) = glue.hub.wait_for("agent")
        sent = glue.hub.send(peer, "__init__")
        with pytest.raises(Exception, match="the agent was sent the unknown call '__init__'"):
            glue.hub.receive(sent)
        assert glue.agent.message("there?") == "agent:there?"


def test_a_slow_peer_is_waited_for():
    class Slow(Counter):
        def message(self, text):
            time.sleep(10 * hub_module.TICK_MILLISECONDS / 1000)
            return "at last"

    with over_zeromq(Enumerator(), Slow()) as glue:
        assert glue.environment.message("") == "at last"


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_paused_peer_is_waited_for_with_more_in_flight_than_its_buffers_hold():
    hub = Hub(sockets.ANY_LOOPBACK_PORT, {"agent": 1}, StopRequest())
    with (
        started("agent", f"--address={hub.address}", f"--agent={ROOT}/tests/toys.py:Dice") as agent,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(hub.close, Goodbye())
        (peer,) = hub.wait_for("agent")
        agent.send_signal(signal.SIGSTOP)
        sent = hub.send(peer, "message", "x" * 20_000_000)
        threading.Timer(13, agent.send_signal, [signal.SIGCONT]).start()
        assert hub.receive(sent) == ""


def test_a_failure_between_calls_answers_the_next_one():
    class Clumsy(Enumerator):
        def learn_pending(self):
            raise ZeroDivisionError("while learning")

    with over_zeromq(Clumsy(), Counter()) as glue:
        initialised(glue).advance([0])
        with pytest.raises(RoleFailedError, match=r"(?s)the agent failed.*while learning"):
            glue.advance([0])


@pytest.mark.parametrize("address", ["tcp://0.0.0.0:5555", "tcp://*:5555", "tcp://example:1"])
def test_an_address_beyond_loopback_needs_keys_before_any_socket_opens(address):
    with pytest.raises(BadInputError, match="needs --keys"):
        sockets.require_if_remote(address, "")


@pytest.mark.skipif(sys.platform == "win32", reason="no permission bits")
def test_keys_are_private_and_never_overwritten(tmp_path):
    assert sockets.create_keys(tmp_path / "keys", "agent")
    secret = tmp_path / "keys" / "agent.key_secret"
    before = secret.read_bytes()
    assert not sockets.create_keys(tmp_path / "keys", "agent")
    assert secret.read_bytes() == before
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
