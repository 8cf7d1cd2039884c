"""Actions a second from `glueq serve pong` for 1 client and for 32, and how long each waits.

Every client is a process with one request in flight. It sends recorded Pong screens, so that the
emulator takes no time from the server. Some crowds add a nuisance: every 10 ms, a new client that
stalls, vanishes or sends rubbish. Arguments go on to the server, as in `--precision bf16`.
"""

import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection

import ale_py
import numpy as np
import zmq

import glueq
from glueq.common import frames
from glueq.environment.roms import find_rom
from glueq.glue.zmq.protocol import CLIENT, VERSION, Act, ClientHello, Codec

CLIENTS = 32
REPETITIONS = 5
TIMED_SECONDS = 0.55


def recorded_screens() -> list[np.ndarray]:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.loadROM(find_rom("pong").path)
    screens = []
    for frame in range(400):
        ale.act(3 + frame // 20 % 2)
        screens.append(ale.getScreenRGB())
    return screens[::25]


def play(address: str, screens: list[np.ndarray], orders: Connection) -> None:
    small = [frames.resize(frames.to_grey(screen)) for screen in screens]
    with glueq.PolicyClient(address) as client:
        while True:
            start, is_small = orders.recv()
            shown = small if is_small else screens
            time.sleep(max(start - time.time(), 0))
            waits: list[float] = []
            while (asked_at := time.time()) < start + TIMED_SECONDS:
                client.act(shown[len(waits) % len(shown)])
                waits.append(time.time() - asked_at)
            orders.send(waits)


def annoy(address: str, screens: list[np.ndarray], orders: Connection) -> None:
    codec, faults = Codec(), itertools.cycle(("stall", "vanish", "rubbish"))
    act = codec.encode("act", Act(screens[0]))
    while True:
        (start, _), sockets = orders.recv(), []
        while time.time() < start + TIMED_SECONDS:
            sockets.append(socket := zmq.Context.instance().socket(zmq.DEALER))
            socket.connect(address)
            socket.send_multipart(codec.encode("hello", ClientHello(VERSION, CLIENT)))
            fault = next(faults)
            socket.send_multipart([os.urandom(100_000)] if fault == "rubbish" else act)
            time.sleep(0.01)
            if fault == "vanish":
                socket.close(linger=0)
        for socket in sockets:
            socket.close(linger=0)
        orders.send([])


def waits_of(clients: list[Connection], is_small: bool) -> list[float]:
    start = time.time() + 0.03
    for client in clients:
        client.send((start, is_small))
    return [seconds for client in clients for seconds in client.recv()]


def measure(address: str, screens: list[np.ndarray]) -> None:
    # Forked, since 32 interpreters take longer to start than the benchmark to run.
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    pipes = []
    for job in (*[play] * CLIENTS, annoy):
        ours, theirs = context.Pipe()
        context.Process(target=job, args=(address, screens, theirs), daemon=True).start()
        pipes.append(ours)
    crowds = {
        "84×84 grey, 1 client": (pipes[:1], True),
        f"84×84 grey, {CLIENTS} clients": (pipes[:CLIENTS], True),
        "210×160 RGB, 1 client": (pipes[:1], False),
        f"210×160 RGB, {CLIENTS} clients": (pipes[:CLIENTS], False),
        "the same, and the nuisance": (pipes, False),
    }
    waits_of(pipes, False)
    repetitions = [[waits_of(*crowd) for crowd in crowds.values()] for _ in range(REPETITIONS)]
    for process in context.active_children():
        process.terminate()

    for (name, (clients, _)), waits in zip(
        crowds.items(), zip(*repetitions, strict=True), strict=True
    ):
        rate = statistics.median(map(len, waits)) / TIMED_SECONDS
        if len(clients) == 1:
            lone_rate = rate
        median, slow = np.percentile(np.concatenate(waits), [50, 99]) * 1000
        print(
            f"{name:<27}{rate:7,.0f} actions/s  {rate / lone_rate:.2f}×  "
            f"median {median:.2f} ms  99th percentile {slow:.2f} ms"
        )


def main() -> None:
    command = [sys.executable, "-P", "-m", "glueq", "serve", "pong", *sys.argv[1:]]
    with (
        tempfile.TemporaryFile("w+") as remarks,  # it names each client that sends rubbish
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=remarks, text=True) as server,
    ):
        try:
            screens = recorded_screens()
            assert server.stdout is not None
            if not (announcement := server.stdout.readline()):
                remarks.seek(0)
                sys.exit(remarks.read())
            measure(announcement.split()[-1], screens)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
