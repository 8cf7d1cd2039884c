"""Network files: plain pickles of builtins and arrays, read and checked without running code.

Each check that the parts agree raises a ValueError, which completes "the file is damaged: ...".
"""

import gzip
import hashlib
import math
import os
import re
import zlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from glueq.common.errors import BadInputError
from glueq.common.user_code import EXTERNAL, split_spec
from glueq.glue.messages import NORMALISER, State, Task, WrapperState
from glueq.glue.spaces import FRAME_SPACE, MAX_ACTIONS, Box, Dict, Leaf, Space, image_layout, leaves
from glueq.storage import action_layout, inert_pickle, migrations, user_state
from glueq.storage.action_layout import LOG_TEMPERATURE, TABLE, ActionLayout, Model, Shapes
from glueq.storage.architecture import Architecture, Branch
from glueq.storage.deep_q_rl.learner import is_learner, network_fields
from glueq.storage.files import check_version, with_home, write_atomically
from glueq.storage.inert_pickle import PickleError
from glueq.storage.sharing import (
    is_withheld,
    shareable_arguments,
    shareable_settings,
    shareable_task,
    with_values_from,
)
from glueq.storage.stored_config import CONFIG_NAME, read_stored_config

_ARGUMENTS = ("env_arg", "encoder_arg", "network_arg")  # those that playing a file needs
_MAX_AXES = 16
_MAX_TABLE_HISTORY = 17
_ACTORS_CRITICS = {"stochastic_actor": (0, 1), "deterministic_actor": (1, 2)}
_MOST_PADDING = 16  # pixels of a frame
_WIDE_DTYPES = {"picture": "float32", "vector": "float64"}
_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64|128)")

FORMAT = "glueq-network"
VERSION = 2
MAX_FILE_BYTES = 2**30  # room for an actor and two critics of the most weights allowed
BEST_NAME = "network_best.pkl"
SHIPPED_GAMES = "pong", "breakout", "qbert"

_GZIP_MAGIC = b"\x1f\x8b"
# After the pickle's end, where `pickle.load` does not look and `pickle.dump` does not carry it on.
_CHECKSUM_LABEL = b"\nglueq sha256 "


def expected_shapes(
    model: Model, architecture: Architecture, task: Task | None, critics: int
) -> Shapes:
    """The arrays that a file with these parts must hold."""
    _check_layers(model, architecture)
    if not reads(architecture, task.observations if task else implied_observations(architecture)):
        raise ValueError("its architecture does not fit its observations")
    if critics not in _ACTORS_CRITICS.get(model, (0,)) or (task is None and model != "q_network"):
        raise ValueError(f"it lacks a part that a {model} needs, or has one too many")
    if task is None:
        return architecture.weight_shapes()
    if model in _ACTORS_CRITICS:
        layout = _checked_layout(model, architecture, task, critics)
        return action_layout.actor_critic_shapes(model, architecture, layout, critics)
    if _combinations(task.actions, "actions") != architecture.actions or len(
        task.action_codes
    ) not in (0, architecture.actions):
        raise ValueError(f"its {architecture.actions} outputs do not fit its actions")
    if model != "table":
        return architecture.weight_shapes()
    if _combinations(task.observations, "observations") > MAX_ACTIONS:
        raise ValueError("it has too many observations for a table")
    return {TABLE: action_layout.table_shape(architecture)}


def checked_weights(expected: Shapes, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The weights as the network holds them: float32, in C order."""
    checked = {}
    for name in (*weights, *(name for name in expected if name not in weights)):
        array = weights.get(name)
        if array is None or array.shape != expected.get(name) or not array.size:
            raise ValueError(f"its array {name} does not fit its architecture")
        with np.errstate(all="ignore"):
            array = checked[name] = np.asarray(array, np.float32, order="C")
        if not np.isfinite(array).all():
            raise ValueError(f"its array {name} holds NaN or infinity")
        if name.endswith(".deviation") and (array <= 0).any():
            raise ValueError(f"its array {name} is not positive")
    return checked


def check_wrapper_state(state: WrapperState, task: Task | None) -> None:
    """Raise a `ValueError` unless the wrappers' state can be read and fits the task."""
    for name, moments in state.moments.items():
        if moments.shape[:1] != (3,) or not np.isfinite(moments).all() or (moments[2] < 0).any():
            raise ValueError(f"its {name} is not a count, a mean and a variance")
    try:
        for packed in state.attributes.values():
            dict(user_state.unpack(packed))
        for packed in state.states.values():
            user_state.unpack(packed)
    except BadInputError:
        raise ValueError("its wrappers' attributes cannot be read") from None
    if state.normaliser:
        own, space = state.moments.get(state.normaliser.moments), task and task.observations
        if own is None or not isinstance(space, Box) or own.shape[1:] != space.shape:
            raise ValueError("its normaliser does not fit its observations")


def implied_observations(architecture: Architecture) -> Space:
    """Return the observation space of a network without a task: bytes in its branches' shapes."""
    parts: dict[str, Space] = {
        branch.leaf: Box(branch.frame_shape, "uint8", (0,), (255,))
        for branch in architecture.branches
    }
    return parts.get("", Dict(parts))


def reads(architecture: Architecture, observations: Space) -> bool:
    """Whether each leaf has one branch, which can make its frames from that leaf."""
    parts = leaves(observations)
    return sorted(parts) == sorted(branch.leaf for branch in architecture.branches) and all(
        is_sound(parts[branch.leaf]) and _branch_reads(branch, parts[branch.leaf])
        for branch in architecture.branches
    )


def _check_layers(model: Model, architecture: Architecture) -> None:
    for branch in architecture.branches:
        if branch.convolutions and len(branch.frame_shape) < 2:
            raise ValueError("it has a convolution on an input that is not an image")
        if branch.dtype not in (None, _WIDE_DTYPES.get(branch.kind)):
            raise ValueError(f"a {branch.kind} cannot have frames of {branch.dtype}")
    plain = Architecture(*msgspec.structs.astuple(architecture)[:4])
    if architecture.has_own_layers and model != "table":  # any network may have an encoder
        plain = replace(plain, module=architecture.module)
    if model == "stochastic_actor":
        plain = replace(plain, core=architecture.core)
    if (
        (architecture.core and not architecture.has_own_layers)
        or (architecture.action_input and (architecture.dueling or architecture.dropout))
        or (architecture.support and architecture.support.low >= architecture.support.high)
        or (architecture.quantiles and (architecture.support or not architecture.has_own_layers))
        or (model != "q_network" and replace(architecture, output_bias=True) != plain)
        or (model == "table" and architecture.history_frames > _MAX_TABLE_HISTORY)
    ):
        raise ValueError("its switches contradict one another")
    if not all(all(layer.output_shape) for layer in architecture.layers()):
        raise ValueError("it has a kernel larger than the image that it reads")


def _combinations(space: Space, what: str) -> int:
    counts: list[int] = []
    for leaf in leaves(space).values():
        if isinstance(leaf, Box) or not is_sound(leaf):
            raise ValueError(f"its {what} are not discrete")
        counts += leaf.counts
    return math.prod(counts) if 0 < len(counts) <= action_layout.MAX_ELEMENTS else 0


def _checked_layout(model: Model, actor: Architecture, task: Task, critics: int) -> ActionLayout:
    parts = leaves(task.actions).values()
    if not all(map(is_sound, parts)) or action_layout.misfit(task.actions):
        raise ValueError("its action space is not one that glueq can use")
    layout = ActionLayout(task.actions)
    if (
        not layout.is_ordered
        or (actor.core and critics)
        or (model == "deterministic_actor" and layout.logits)
        or actor.actions != action_layout.actor_outputs(layout, critics)
        or (task.action_codes and (layout.continuous or layout.counts != [len(task.action_codes)]))
    ):
        raise ValueError(f"its {actor.actions} outputs do not fit its actions")
    return layout


def _branch_reads(branch: Branch, leaf: Leaf) -> bool:
    is_flat = branch.frame_shape == (math.prod(leaf.shape),)
    if not isinstance(leaf, Box):
        return branch.kind == "one_hot" and is_flat and branch.counts == leaf.counts
    if branch.kind != "picture":
        return branch.kind == "vector" and is_flat
    image = image_layout(leaf)
    if image is None or len(branch.frame_shape) < 2:
        return False
    if branch.block:
        sides = zip(image[:2], branch.frame_shape, branch.block, strict=False)
        fits = all(
            side <= kept * block <= side + _MOST_PADDING * block and block <= side
            for side, kept, block in sides
        )
    else:
        fits = branch.frame_shape[:2] in (image[:2], FRAME_SPACE.shape)
    channels = math.prod(branch.frame_shape[2:])
    is_greyed = image.channels == 3 and channels == image.frames
    return fits and (is_greyed or channels == image.frames * image.channels)


def is_sound(leaf: Leaf) -> bool:
    """Whether a leaf that a file describes is one that an environment could have."""
    if len(leaf.shape) > _MAX_AXES or min(leaf.shape, default=1) < 1:
        return False
    if isinstance(leaf, Box):
        return bool(leaf.low and leaf.high and _NUMERIC.fullmatch(leaf.dtype))
    return len(leaf.counts) == len(leaf.firsts) == math.prod(leaf.shape) and all(
        count >= 1 and abs(first) + count < 2**63
        for count, first in zip(leaf.counts, leaf.firsts, strict=True)
    )


class NetworkFile(msgspec.Struct, kw_only=True):
    """A network file's content: the weights, and all that is needed to play them."""

    format: str = FORMAT
    version: int = VERSION
    agent: str = "dqn"  # the one that can play it and train it further
    model: Model = "q_network"
    architecture: Architecture
    weights: dict[str, np.ndarray]
    task: Task | None  # None where the file does not say what it was trained on
    step: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None
    test_epsilon: Annotated[float, msgspec.Meta(ge=0, le=1)]
    # Outputs × this are in reward units.
    reward_scale: Annotated[float, msgspec.Meta(gt=0, le=3e38)] = 1.0
    settings: dict[str, Any] = {}
    critics: Annotated[int, msgspec.Meta(ge=0, le=2)] = 0  # beside an actor
    episodes: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0  # behind a table
    wrapper_state: WrapperState | None = None  # what the environment's wrappers learnt

    @property
    def has_actor(self) -> bool:
        """Whether its network gives actions, in place of a Q-value for each."""
        return self.model in _ACTORS_CRITICS

    @property
    def has_soft_actor(self) -> bool:
        """Whether it holds what SAC needs in order to train its actor further."""
        return self.model == "deterministic_actor" and LOG_TEMPERATURE in self.weights

    @property
    def has_whole_recipe(self) -> bool:
        """Say whether `settings` are the whole settings of a run.

        The files of a plain `Learner` and of deep_q_rl have only some of them.
        """
        return "preset" in self.settings and self.step is not None

    def to_state(self) -> State:
        state = msgspec.to_builtins(self._without_arrays())
        if self.wrapper_state is not None:
            state["wrapper_state"] = self.wrapper_state.to_state()
        return state | {"weights": self.weights}

    def shareable(self) -> "NetworkFile":
        """Return a copy without the folders and the private arguments of the run."""
        task, architecture = self.task and shareable_task(self.task), self.architecture
        if module := architecture.module:
            arguments = shareable_arguments(module.arguments, keeps_text=True)
            architecture = _with_module_arguments(architecture, arguments)
        settings = shareable_settings(self.settings)
        return replace(self, task=task, architecture=architecture, settings=settings)

    def wrappers_to_apply(self) -> list[str]:
        """Return the `--wrapper`s that the network's user must apply.

        A normaliser that the network has absorbed is left out.
        """
        names = [name.removeprefix(EXTERNAL) for name in self.task.wrappers] if self.task else []
        if self.wrapper_state and self.wrapper_state.normaliser:
            return [name for name in names if split_spec(name)[1] != NORMALISER]
        return names

    def _without_arrays(self) -> "NetworkFile":
        return replace(self, weights={}, wrapper_state=None)

    @classmethod
    def from_state(cls, state: Any, source: str = "the network") -> "NetworkFile":
        if not isinstance(state, dict) or not _is_text(state.get("format"), FORMAT):
            raise BadInputError(f"{source} is not a glueq network file")
        check_version(source, "network file", state.get("version"), VERSION)
        try:
            state = migrations.upgrade_network(state, state["version"]) | {"version": VERSION}
            network = msgspec.convert(state, cls)
            # It will travel to the agent, so all but its weights must fit into a message.
            msgspec.msgpack.encode(network._without_arrays())
            shapes = expected_shapes(
                network.model, network.architecture, network.task, network.critics
            )
            if network.has_soft_actor:
                shapes |= action_layout.soft_actor_shapes(network.architecture)
            network.weights = checked_weights(shapes, network.weights)
            if network.wrapper_state is not None:
                check_wrapper_state(network.wrapper_state, network.task)
        except IndexError:  # msgspec takes an array for a mapping
            raise BadInputError(f"{source} is damaged: it has an array out of place") from None
        except (ValueError, TypeError, OverflowError) as error:
            reason = " ".join(str(error)[:200].split())
            raise BadInputError(f"{source} is damaged: {reason}") from None
        return network


def or_shipped(path: str | Path) -> Path:
    """Return the path, or glueq's own network for the game of that name if no file has the name."""
    if (game := os.fspath(path).lower()) in SHIPPED_GAMES and not os.path.lexists(path):
        return Path(str(resources.files("glueq") / "trained" / f"{game}.pkl"))
    return Path(with_home(path))


def resolve_network_path(path: str | Path) -> Path:
    """The network file that a path stands for. A run folder stands for its best network."""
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
    """Read and check one of glueq's or deep_q_rl's network files, plain or gzipped."""
    path = resolve_network_path(path)
    try:
        parsed = inert_pickle.parse(_checked(_read_bytes(path)))
        if is_learner(parsed):
            # Through the plain form, so that it passes every check that glueq's own files do.
            state = NetworkFile(**network_fields(parsed)).to_state()
        else:
            state = inert_pickle.to_plain(parsed)
    except PickleError as error:
        raise BadInputError(f"the network file {path} {error}") from None
    return _with_private_arguments(NetworkFile.from_state(state, str(path)), path.parent)


def _with_private_arguments(network: NetworkFile, folder: Path) -> NetworkFile:
    """Restore the withheld arguments from the run's config, if the file is in its run's folder."""
    names = [name for name in _ARGUMENTS if any(map(is_withheld, _arguments(network, name)))]
    if not names or not (folder / CONFIG_NAME).is_file():
        return network
    private = read_stored_config(folder / CONFIG_NAME)
    shared = shareable_settings(private)
    if any(shared.get(name) != network.settings.get(name) for name in ("env", *names)):
        return network  # the folder is another run's
    network.settings |= {name: private[name] for name in names}
    if task := network.task:
        arguments = with_values_from(private.get("env_arg", ()), task.arguments)
        network.task = replace(task, arguments=tuple(arguments))
    if module := network.architecture.module:
        own = [*private.get("encoder_arg", ()), *private.get("network_arg", ())]
        network.architecture = _with_module_arguments(
            network.architecture, with_values_from(own, module.arguments)
        )
    return network


def _with_module_arguments(architecture: Architecture, arguments: list[str]) -> Architecture:
    assert architecture.module is not None
    return replace(architecture, module=replace(architecture.module, arguments=tuple(arguments)))


def _arguments(network: NetworkFile, name: str) -> list[str]:
    arguments = network.settings.get(name)
    return [each for each in arguments if isinstance(each, str)] if type(arguments) is list else []


def write_network(path: Path, network: NetworkFile) -> None:
    """Write a network file atomically, without what is private, and with a checksum at its end."""
    content = inert_pickle.dumps(network.shareable().to_state())
    write_atomically(path, content + _CHECKSUM_LABEL + _digest(content))


def _checked(content: bytes) -> bytes:
    """Verify the checksum. A sound file has both the label and the right digest, or neither."""
    digest_start = len(content) - len(_digest(b""))
    end = max(digest_start - len(_CHECKSUM_LABEL), 0)
    is_labelled = content[end:digest_start] == _CHECKSUM_LABEL
    if not is_labelled and _CHECKSUM_LABEL in content[end:]:
        raise PickleError("is cut off within its checksum")
    if is_labelled != (content[digest_start:] == _digest(memoryview(content)[:end])):
        raise PickleError("is damaged: it does not match its checksum")
    return content


def _digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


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
