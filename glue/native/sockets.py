"""Addresses, and the socket options and frame loops that both ends share."""

import contextlib
import ipaddress
import socket as system_socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import zmq

from glueq.glue.errors import BadInputError
from glueq.glue.native.codec import MAX_FRAME_BYTES

Socket: TypeAlias = zmq.Socket[bytes]

TICK_MILLISECONDS = 200
"""How long a receive waits before its caller looks for dead peers and requests to stop."""

ANY_LOOPBACK_PORT = "tcp://127.0.0.1:*"

# Plain integers, because arithmetic on pyzmq's enums costs as much as sending a frame.
_DONTWAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE) | _DONTWAIT


def private_address(folder: Path) -> str:
    """A socket in `folder`, which only its owner may enter; a loopback port where none can be."""
    path = str(folder / "glue")
    if zmq.has("ipc") and sys.platform != "win32" and len(path.encode()) <= zmq.IPC_PATH_MAX_LEN:
        return f"ipc://{path}"
    return ANY_LOOPBACK_PORT


def is_local(address: str) -> bool:
    scheme, separator, place = address.partition("://")
    if not separator or scheme not in ("ipc", "tcp") or (scheme == "tcp" and ":" not in place):
        raise BadInputError(f"--address {address} is neither tcp://HOST:PORT nor ipc://PATH")
    if scheme == "ipc":
        return True
    host = place.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def open_socket(context: zmq.Context[Socket], kind: int, address: str) -> Socket:
    socket = context.socket(kind)
    socket.rcvtimeo = TICK_MILLISECONDS
    socket.linger = 1000
    socket.sndhwm = 0  # few calls are ever in flight, and pings must not block behind a slow peer
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.ipv6 = "[" in address
    # A process that dies closes its socket. These catch a host that vanishes, and since the
    # kernel answers them, a process that is busy or paused is never taken for dead.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 4
    socket.tcp_keepalive_intvl = 2
    socket.tcp_keepalive_cnt = 3
    # No tcp_maxrt: Linux applies it to a paused peer whose buffers are full, too.
    return socket


def send_frames(socket: Socket, frames: Sequence[bytes]) -> None:
    for frame in frames[:-1]:
        socket.send(frame, _MORE)
    socket.send(frames[-1], _DONTWAIT)


def receive_frames(socket: Socket) -> list[Any] | None:
    """The next message, or None after a tick of silence."""
    try:
        frame = socket.recv(copy=False)
    except zmq.Again:
        return None
    frames = [frame.bytes]
    while frame.more:
        frame = socket.recv(copy=False)
        frames.append(frame.bytes)
    return frames


def check_vacant(address: str) -> None:
    """ZeroMQ would delete whatever has an ipc address's path: a file, or another's socket."""
    path = Path(address.removeprefix("ipc://"))
    if not address.startswith("ipc://") or not path.exists():
        return
    if not path.is_socket():
        raise OSError("a file has that name")
    with system_socket.socket(system_socket.AF_UNIX) as probe:
        probe.setblocking(False)
        with contextlib.suppress(ConnectionRefusedError):  # left by a server that is gone
            probe.connect(str(path))
            raise OSError("Address already in use")
