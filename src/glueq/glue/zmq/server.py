"""A role's end of the native transport: connect, then answer calls until the goodbye."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from glueq.common.errors import BadInputError, PeerLostError, ProtocolError
from glueq.common.stopping import RoleCall, StopRequest
from glueq.glue.messages import RoleName
from glueq.glue.roles import BatchAgent, Role
from glueq.glue.zmq.protocol import SIGNATURES, VERSION, Codec, Failure, Goodbye, Hello
from glueq.glue.zmq.sockets import (
    REFUSALS,
    Socket,
    connect,
    end_if_silent,
    open_socket,
    receive_frames,
    require_if_remote,
    secure_client,
    send_frames,
)


def serve(
    name: RoleName,
    make_role: Callable[[], Role],
    address: str,
    stop: StopRequest,
    keys: str = "",
) -> Goodbye:
    """Play the role for the experiment at `address`, which need not be listening yet."""
    require_if_remote(address, keys)
    context: zmq.Context[Socket] = zmq.Context()
    try:
        socket = open_socket(context, zmq.DEALER, address)
        socket.handshake_ivl = 0  # the experiment may be paused
        if keys:
            secure_client(socket, keys, name)
        events = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | REFUSALS)
        connect(socket, address)
        return _Server(name, socket, events, stop).run(make_role)
    finally:
        context.destroy(linger=0)


class _Server:
    def __init__(self, name: RoleName, socket: Socket, events: Socket, stop: StopRequest) -> None:
        self._name = name
        self._socket = socket
        self._events = events
        self._stop = stop
        self._codec = Codec()
        self._welcomed = False
        self._descriptors: list[int] = []
        self._stop_forwarded = False
        self._cleaned_up = True
        self._role: Role | None = None
        # From work done between calls; it becomes the reply to every later one.
        self._failure: Failure | None = None

    def run(self, make_role: Callable[[], Role]) -> Goodbye:
        self._send(self._codec.encode("hello", Hello(VERSION, self._name)))
        self._between_calls(lambda: setattr(self, "_role", make_role()))
        try:
            return self._answer_calls()
        finally:
            if self._role is not None and not self._cleaned_up:
                self._between_calls(self._role.cleanup)

    def _answer_calls(self) -> Goodbye:
        while True:
            frames = self._next_message()
            try:
                call, body = self._codec.open(frames)
                if call == "goodbye":
                    return self._codec.decode(body, frames, Goodbye)
            except ProtocolError as error:
                raise ProtocolError(f"the experiment sent {error}") from None
            if call == "welcome":
                self._welcomed = True
            elif call == "ping":
                self._stop.reclaim_signals()
            else:
                self._send(self._answer(call, body, frames))
                if call == "step" and isinstance(self._role, BatchAgent):
                    with RoleCall(self._name, "learning", "own"):
                        self._between_calls(self._role.learn_pending)
                elif call in ("describe", "init") and self._role is not None:
                    self._between_calls(self._role.work_ahead)

    def _answer(self, call: str, body: msgspec.Raw, frames: list[bytes]) -> list[bytes]:
        if self._failure is not None:
            return self._codec.encode("error", self._failure)
        try:
            arguments = self._arguments(call, body, frames)
            self._cleaned_up = call == "cleanup"
            with RoleCall(self._name, call, "own"):
                reply = getattr(self._role, call)(*arguments)
            try:
                return self._codec.encode(call, reply)
            except ProtocolError as error:
                raise ProtocolError(f"the {self._name} cannot send {error}") from None
        except Exception as error:
            return self._codec.encode("error", Failure.of(error, self._name))

    def _arguments(self, call: str, body: msgspec.Raw, frames: list[bytes]) -> tuple[Any, ...]:
        try:
            signature = SIGNATURES[self._name].get(call)
            if signature is None:
                raise ProtocolError(f"the unknown call {call!r:.40}")
            argument = self._codec.decode(body, frames, signature.argument)
        except ProtocolError as error:
            raise ProtocolError(f"the {self._name} was sent {error}") from None
        return () if signature.argument is None else (argument,)

    def _between_calls(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._failure = self._failure or Failure.of(error, self._name)

    def _next_message(self) -> list[bytes]:
        while True:
            if self._stop.signal_name and self._welcomed and not self._stop_forwarded:
                # Only the experiment can save, so it decides when this role may go.
                self._send(self._codec.encode("stop", self._stop.signal_name))
                self._stop_forwarded = True
            frames = receive_frames(self._socket, None if self._welcomed else self._descriptors)
            if frames is not None:
                return frames
            end_if_silent(self._descriptors)
            if not self._welcomed:
                self._stop.raise_if_requested()
            if self._events.poll(0):
                return receive_frames(self._socket) or self._fail_on_event()

    def _fail_on_event(self) -> list[bytes]:
        if recv_monitor_message(self._events)["event"] & REFUSALS:
            raise BadInputError(
                f"the experiment refused the {self._name}'s connection: check that both use "
                "--keys, and that each folder holds the other's public key"
            )
        raise PeerLostError("the experiment is gone: its process died or its host went silent")

    def _send(self, frames: list[bytes]) -> None:
        # This fails only once the connection has, which the next receive will report.
        with contextlib.suppress(zmq.Again):
            send_frames(self._socket, frames)
