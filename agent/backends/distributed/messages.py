"""What the agent tells the other ranks beside tensors: plain data, never a pickle."""

from typing import Any

import msgspec

from glueq.agent.batch import Batch
from glueq.glue.messages import AgentSetup, State
from glueq.glue.zmq.protocol import Codec


class RankSetup(msgspec.Struct):
    """All that a rank needs to build the agent's learner."""

    agent: str  # its name in the registry
    setup: AgentSetup
    first: State  # the content of a network file
    gpu: int | None  # the first of each host's
    precision: str
    threads: int
    torch_threads: int
    queues_updates: bool


class NextUpdate(msgspec.Struct):
    """The whole batch, and whatever the agent has changed in its learner since the last update."""

    batch: Batch[Any]
    step: int
    episodes: int
    attributes: State | None  # the add-on's
    state: State | None  # the learner's whole state, at the start and after each checkpoint


def encode(message: Any) -> bytes:
    """A message, arrays included, as bytes."""
    return msgspec.msgpack.encode(Codec().encode("", message))


def decode(data: memoryview, kind: Any) -> Any:
    """The inverse of `encode`, checked against the type `kind`."""
    codec, frames = Codec(), msgspec.msgpack.decode(data, type=list[bytes])
    return codec.decode(codec.open(frames)[1], frames, kind)
