"""Network files: plain pickles of builtins and arrays, read without running anything."""

import gzip
import hashlib
import os
import zlib
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from glueq.glue.errors import BadInputError
from glueq.glue.messages import State, Task
from glueq.glue.user_code import EXTERNAL, split_spec
from glueq.glue.wrapper_state import NORMALISER, WrapperState
from glueq.storage import consistency, deep_q_rl, inert_pickle
from glueq.storage.architecture import Architecture
from glueq.storage.files import check_version, with_home, write_atomically
from glueq.storage.inert_pickle import PickleError

FORMAT = "glueq-network"
VERSION = 1
MAX_FILE_BYTES = 2**30  # room for an actor and two critics of the most weights allowed
BEST_NAME = "network_best.pkl"

_GZIP_MAGIC = b"\x1f\x8b"
# After the pickle's end, where `pickle.load` does not look and `pickle.dump` does not carry it on.
_CHECKSUM_LABEL = b"\nglueq sha256 "


class NetworkFile(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    agent: str = "dqn"
    architecture: Architecture
    weights: dict[str, np.ndarray]
    task: Task | None  # None where the file does not say what it was trained on
    step: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None
    test_epsilon: Annotated[float, msgspec.Meta(ge=0, le=1)]
    # Outputs × this are in reward units.
    reward_scale: Annotated[float, msgspec.Meta(gt=0, le=3e38)] = 1.0
    settings: dict[str, Any] = {}
    critics: Annotated[int, msgspec.Meta(ge=0, le=2)] = 0  # PPO's and DDPG's, beside the actor
    episodes: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0  # behind a table
    wrapper_state: WrapperState | None = None  # what the environment's wrappers learnt

    def to_state(self) -> State:
        state = msgspec.to_builtins(self._without_arrays())
        # Most files have none of these.
        _drop_unset(state, "critics", "episodes", "wrapper_state")
        _drop_unset(state["task"] or {}, "watched_wrappers")
        for branch in state["architecture"]["branches"]:
            _drop_unset(branch, "block", "dtype")
        if self.wrapper_state is not None:
            state["wrapper_state"] = self.wrapper_state.to_state()
        return state | {"weights": self.weights}

    def wrappers_to_apply(self) -> list[str]:
        """The `--wrapper`s that its user must apply: all but a normaliser that it has taken in."""
        names = [name.removeprefix(EXTERNAL) for name in self.task.wrappers] if self.task else []
        if self.wrapper_state and self.wrapper_state.normaliser:
            return [name for name in names if split_spec(name)[1] != NORMALISER]
        return names

    def _without_arrays(self) -> "NetworkFile":
        return msgspec.structs.replace(self, weights={}, wrapper_state=None)

    @classmethod
    def from_state(cls, state: Any, source: str = "the network") -> "NetworkFile":
        if not isinstance(state, dict) or not _is_text(state.get("format"), FORMAT):
            raise BadInputError(f"{source} is not a glueq network file")
        check_version(source, "network file", state.get("version"), VERSION)
        try:
            network = msgspec.convert(state, cls)
            # It will travel to the agent, so all but its weights must fit into a message.
            msgspec.msgpack.encode(network._without_arrays())
            shapes = consistency.expected_shapes(
                network.agent, network.architecture, network.task, network.critics
            )
            network.weights = consistency.checked_weights(shapes, network.weights)
            if network.wrapper_state is not None:
                consistency.check_wrapper_state(network.wrapper_state, network.task)
        except IndexError:  # msgspec takes an array for a mapping
            raise BadInputError(f"{source} is damaged: it has an array out of place") from None
        except (ValueError, TypeError, OverflowError) as error:
            reason = " ".join(str(error)[:200].split())
            raise BadInputError(f"{source} is damaged: {reason}") from None
        return network


def or_shipped(path: str | Path) -> Path:
    """`pong`, where nothing has that name, is the network that comes with glueq."""
    if os.fspath(path).lower() == "pong" and not os.path.lexists(path):
        return Path(str(resources.files("glueq") / "pong.pkl"))
    return Path(with_home(path))


def resolve_network_path(path: str | Path) -> Path:
    """A run folder stands for its best network."""
    try:
        path = or_shipped(path)
        if not path.is_dir():
            return path
        if (path / BEST_NAME).exists():
            return path / BEST_NAME
    except OSError as error:
        raise _unreadable(path, error) from None
    raise BadInputError(f"{path} is a folder without a {BEST_NAME}; name a network file")


def read_network(path: str | Path) -> NetworkFile:
    """One of glueq's files or of deep_q_rl's, plain or gzipped."""
    path = resolve_network_path(path)
    try:
        parsed = inert_pickle.parse(_checked(_read_bytes(path)))
        if deep_q_rl.is_learner(parsed):
            # Through the plain form, so that it passes every check that glueq's own files do.
            state = NetworkFile(**deep_q_rl.network_fields(parsed)).to_state()
        else:
            state = inert_pickle.to_plain(parsed)
    except PickleError as error:
        raise BadInputError(f"the network file {path} {error}") from None
    return NetworkFile.from_state(state, str(path))


def write_network(path: Path, network: NetworkFile) -> None:
    content = inert_pickle.dumps(network.to_state())
    write_atomically(path, content + _CHECKSUM_LABEL + _digest(content))


def _checked(content: bytes) -> bytes:
    """A file has both the label and the right digest, or neither."""
    digest_start = len(content) - len(_digest(b""))
    end = max(digest_start - len(_CHECKSUM_LABEL), 0)
    is_labelled = content[end:digest_start] == _CHECKSUM_LABEL
    if is_labelled != (content[digest_start:] == _digest(memoryview(content)[:end])):
        raise PickleError("is damaged: it does not match its checksum")
    return content


def _digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _drop_unset(fields: State, *names: str) -> None:
    for name in names:
        if name in fields and not fields[name]:
            del fields[name]


def _is_text(value: Any, text: str) -> bool:
    return isinstance(value, str) and value == text


def _read_bytes(path: Path) -> bytes:
    too_large = PickleError(f"is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise too_large
            is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
            data = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_FILE_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise PickleError("is cut off or damaged") from None
    except OSError as error:
        raise _unreadable(path, error) from None
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    if not data:
        raise PickleError("is empty")
    return data


def _unreadable(path: str | Path, error: Exception) -> BadInputError:
    reason = getattr(error, "strerror", None) or error
    return BadInputError(f"cannot read the network file {path}: {reason}")
