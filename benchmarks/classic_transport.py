"""The old ALE's 400 KB observations through `glueq glue`, against a bare socket relay.

Both serve the same trivial clients, and are timed in turns so that a busy machine slows them alike.
The target is half the relay's rate; the exit status is 1 if it is missed.
"""

import argparse
import contextlib
import multiprocessing
import socket
import statistics
import struct
import subprocess
import sys
import time

TARGET_RATIO = 0.5
OBSERVED_INTS = 128 + 210 * 160 * 3
TIMED_STEPS = 200

HEADER = struct.Struct(">ii")
HELLO_EXPERIMENT, HELLO_AGENT, HELLO_ENVIRONMENT = 1, 2, 3
AGENT_START, AGENT_STEP, ENV_START, ENV_STEP, RL_EPISODE = 5, 6, 12, 13, 27


def message(opcode, payload=b""):
    return HEADER.pack(opcode, len(payload)) + payload


def value(ints):
    return struct.pack(">iii", ints, 0, 0) + bytes(4 * ints)


class Link:
    """A socket that reads each message into the same buffer."""

    def __init__(self, link):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.send = link, link.sendall
        self._buffer = memoryview(bytearray(2**19))

    def receive(self):
        """A whole message, or None at the end of the stream."""
        filled, size = 0, HEADER.size
        while filled < size:
            if not (count := self.socket.recv_into(self._buffer[filled:])):
                return None
            filled += count
            if filled >= HEADER.size:
                size = HEADER.size + HEADER.unpack_from(self._buffer)[1]
        return self._buffer[:size]


def dial(port, hello):
    link = Link(socket.create_connection(("127.0.0.1", port)))
    link.send(message(hello))
    return link


def answer(port, hello):
    """The agent or the environment: the same replies, for as long as it is asked."""
    replies = {
        AGENT_START: message(AGENT_START, value(1)),
        AGENT_STEP: message(AGENT_STEP, value(1)),
        ENV_START: message(ENV_START, value(OBSERVED_INTS)),
        ENV_STEP: message(ENV_STEP, bytes(12) + value(OBSERVED_INTS)),
    }
    link = dial(port, hello)
    while (request := link.receive()) and request[3] in replies:
        link.send(replies[request[3]])


def relay(server):
    """RL_episode with no checks, no decoding and no copy: each header is rewritten in place."""
    accepted = [server.accept()[0] for _ in range(3)]
    links = {link.recv(HEADER.size, socket.MSG_WAITALL)[3]: Link(link) for link in accepted}
    experiment, agent, environment = (links[hello] for hello in sorted(links))

    def forward(source, target, opcode, skipped_bytes=0):
        data = source.receive()[skipped_bytes:]
        HEADER.pack_into(data, 0, opcode, len(data) - HEADER.size)
        target.send(data)

    while request := experiment.receive():
        (limit,) = struct.unpack_from(">i", request, HEADER.size)
        environment.send(message(ENV_START))
        forward(environment, agent, AGENT_START)
        for _ in range(limit - 1):
            forward(agent, environment, ENV_STEP)
            forward(environment, agent, AGENT_STEP, skipped_bytes=4)  # the terminal flag
        agent.receive()
        experiment.send(message(RL_EPISODE, bytes(4)))


def spawn(resources, function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    resources.callback(process.join)
    resources.callback(process.kill)


def start_glueq(resources):
    command = [sys.executable, "-P", "-m", "glueq", "glue", "--glue-port=0"]
    process = resources.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    resources.callback(process.kill)
    return int(process.stderr.readline().rpartition(":")[2])


def start_relay(resources):
    server = resources.enter_context(socket.create_server(("127.0.0.1", 0)))
    spawn(resources, relay, server)
    return server.getsockname()[1]


def steps_per_second(experiment):
    began = time.perf_counter()
    experiment.send(message(RL_EPISODE, struct.pack(">i", TIMED_STEPS)))
    if experiment.receive() != message(RL_EPISODE, bytes(4)):
        raise SystemExit("the episode failed")
    return TIMED_STEPS / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15.0, help="how long to measure")
    seconds = parser.parse_args().seconds
    with contextlib.ExitStack() as resources:
        experiments = []
        for port in (start_glueq(resources), start_relay(resources)):
            spawn(resources, answer, port, HELLO_AGENT)
            spawn(resources, answer, port, HELLO_ENVIRONMENT)
            experiments.append(dial(port, HELLO_EXPERIMENT))
            steps_per_second(experiments[-1])  # includes the processes' start
        repetitions, deadline = [], time.monotonic() + seconds
        while not repetitions or time.monotonic() < deadline:
            repetitions.append([steps_per_second(each) for each in experiments])

    ours, bare = map(statistics.median, zip(*repetitions, strict=True))
    ratio = statistics.median(first / second for first, second in repetitions)
    size_bytes = len(value(OBSERVED_INTS))
    print(f"Observations of {size_bytes:,} bytes; medians of {len(repetitions)} repetitions")
    print(f"glueq glue  {ours:8,.0f} steps/s\nbare relay  {bare:8,.0f} steps/s")
    print(f"ratio       {ratio:8.2f} (target {TARGET_RATIO})")
    return int(ratio < TARGET_RATIO)


if __name__ == "__main__":
    sys.exit(main())
