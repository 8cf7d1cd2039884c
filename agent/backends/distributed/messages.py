"""What learners tell one another beside weights and gradients: plain data, never a pickle."""

import struct
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from glueq.agent.trees import tree_map
from glueq.glue.messages import State
from glueq.glue.zmq.protocol import Codec

_LABEL = struct.Struct(
    "<QQ"
)  # the length of this message, and of the longest of those sent with it
_SPARE_BYTES = 256


class RankSetup(msgspec.Struct):
    """All that a learner needs to build the agent's networks."""

    network: State  # the content of a network file
    frozen_layers: list[str]
    settings: dict[str, Any]
    gpu: int | None  # the first of each host's
    precision: str
    threads: int
    torch_threads: int


class Order(msgspec.Struct):
    """One learner's part in an update. In a roll call there is none."""

    shard: Any  # its samples of the batch
    inputs: Any  # what all ranks get alike
    share: float  # of the batch's loss
    seed: int  # for users' code
    changed_weights: list[int]  # which of the job's sets will follow


class Report(msgspec.Struct):
    """What a rank answers to an order, beside its gradient."""

    loss: float
    metrics: dict[str, float]
    per_sample: dict[str, Any]


class Envelopes:
    """A collective call moves a size that all know beforehand: here, that of the last messages.

    Asking for the size first would double the calls.
    """

    def __init__(self) -> None:
        self._room_bytes = 0

    def sealed(self, data: bytes = b"", longest: int = 0) -> Tensor:
        envelope = bytearray(_LABEL.size + self._room_bytes)
        _LABEL.pack_into(envelope, 0, len(data), longest)
        if longest <= self._room_bytes:
            envelope[_LABEL.size : _LABEL.size + len(data)] = data
        return torch.frombuffer(envelope, dtype=torch.uint8)

    def opened(self, envelopes: Sequence[Tensor]) -> list[memoryview]:
        """Nothing if a message did not fit. Sent again, it will."""
        views = [each.numpy().data for each in envelopes]
        lengths, longest = zip(*map(_LABEL.unpack_from, views), strict=True)
        did_fit, self._room_bytes = max(longest) <= self._room_bytes, max(longest) + _SPARE_BYTES
        contents = [view[_LABEL.size :][:n] for view, n in zip(views, lengths, strict=True)]
        return contents if did_fit else []


def encode(message: Any) -> bytes:
    """A message, arrays included, as bytes."""
    return msgspec.msgpack.encode(Codec().encode("", message))


def decode(data: memoryview, kind: Any) -> Any:
    """The inverse of `encode`, checked against the type `kind`."""
    codec, frames = Codec(), msgspec.msgpack.decode(data, type=list[bytes])
    return codec.decode(codec.open(frames)[1], frames, kind)


def as_arrays(tree: Any) -> Any:
    """The tree with its tensors as arrays on the host."""
    return tree_map(lambda leaf: leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf, tree)


def as_tensors(tree: Any, device: torch.device) -> Any:
    """Copies, since a message's arrays are read-only."""
    return tree_map(
        lambda x: torch.tensor(x, device=device) if isinstance(x, np.ndarray) else x, tree
    )
