"""Whether the parts of a network file agree, so that no later step trips over them.

Each check raises a ValueError that completes the sentence "the file is damaged: ...".
"""

import math
import re
from collections.abc import Mapping

import msgspec
import numpy as np

from glueq.glue.actions import MAX_ACTIONS
from glueq.glue.errors import BadInputError
from glueq.glue.messages import Task
from glueq.glue.pictures import as_picture
from glueq.glue.spaces import Box, Dict, Leaf, Space, leaves
from glueq.glue.wrapper_state import WrapperState
from glueq.storage import action_layout, agent_arrays, user_state
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import DDPG, PPO, TABLE, TABULAR, Shapes
from glueq.storage.architecture import Architecture, Branch

_MAX_AXES = 16
_MAX_TABLE_HISTORY = 17
_CRITICS = {"dqn": (0,), PPO: (0, 1), DDPG: (1, 2), TABULAR: (0,)}
_RESIZED = (84, 84)  # glue.frames has this too, but would bring OpenCV into every reader
_MOST_PADDING = 16  # pixels of a frame
_WIDE_DTYPES = {"picture": "float32", "vector": "float64"}
_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64|128)")


def expected_shapes(
    agent: str, architecture: Architecture, task: Task | None, critics: int
) -> Shapes:
    """The arrays that a file with these parts must hold."""
    if agent not in _CRITICS:
        raise ValueError(f"it is for the unknown agent {agent!r}")
    _check_layers(agent, architecture)
    if not reads(architecture, task.observations if task else implied_observations(architecture)):
        raise ValueError("its architecture does not fit its observations")
    if critics not in _CRITICS[agent] or (task is None and agent != "dqn"):
        raise ValueError(f"it lacks a part that the agent {agent} needs, or has one too many")
    if task is None:
        return architecture.weight_shapes()
    if agent in (PPO, DDPG):
        layout = _checked_layout(agent, architecture, task, critics)
        return agent_arrays.actor_critic_shapes(agent, architecture, layout, critics)
    if _combinations(task.actions, "actions") != architecture.actions or len(
        task.action_codes
    ) not in (0, architecture.actions):
        raise ValueError(f"its {architecture.actions} outputs do not fit its actions")
    if agent != TABULAR:
        return architecture.weight_shapes()
    if _combinations(task.observations, "observations") > MAX_ACTIONS:
        raise ValueError("it has too many observations for a table")
    return {TABLE: agent_arrays.table_shape(architecture)}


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
    for name, moments in state.moments.items():
        if moments.shape[:1] != (3,) or not np.isfinite(moments).all() or (moments[2] < 0).any():
            raise ValueError(f"its {name} is no count, mean and variance")
    try:
        for packed in state.attributes.values():
            dict(user_state.unpack(packed))
    except BadInputError:
        raise ValueError("its wrappers' attributes cannot be read") from None
    if state.normaliser:
        own, space = state.moments.get(state.normaliser.moments), task and task.observations
        if own is None or not isinstance(space, Box) or own.shape[1:] != space.shape:
            raise ValueError("its normaliser does not fit its observations")


def implied_observations(architecture: Architecture) -> Space:
    """A network without a task takes bytes, in the shapes of its branches."""
    parts: dict[str, Space] = {
        branch.leaf: Box(branch.frame_shape, "uint8", (0,), (255,))
        for branch in architecture.branches
    }
    return parts.get("", Dict(parts))


def reads(architecture: Architecture, observations: Space) -> bool:
    """Whether each leaf has one branch, which can make its frames from that leaf."""
    parts = leaves(observations)
    return sorted(parts) == sorted(branch.leaf for branch in architecture.branches) and all(
        _is_sound(parts[branch.leaf]) and _branch_reads(branch, parts[branch.leaf])
        for branch in architecture.branches
    )


def _check_layers(agent: str, architecture: Architecture) -> None:
    for branch in architecture.branches:
        if branch.convolutions and len(branch.frame_shape) < 2:
            raise ValueError("it has a convolution on an input that is no picture")
        if branch.dtype not in (None, _WIDE_DTYPES.get(branch.kind)):
            raise ValueError(f"a {branch.kind} cannot have frames of {branch.dtype}")
    plain = Architecture(*msgspec.structs.astuple(architecture)[:4])
    if architecture.has_own_layers and agent != TABULAR:  # any agent's network may have an encoder
        plain = msgspec.structs.replace(plain, module=architecture.module)
    if (
        (architecture.action_input and (architecture.dueling or architecture.dropout))
        or (architecture.support and architecture.support.low >= architecture.support.high)
        or (agent != "dqn" and msgspec.structs.replace(architecture, output_bias=True) != plain)
        or (agent == TABULAR and architecture.history_frames > _MAX_TABLE_HISTORY)
    ):
        raise ValueError("its switches contradict one another")
    if not all(layer.positions for layer in architecture.layers()):
        raise ValueError("it has a kernel larger than the picture that it reads")


def _combinations(space: Space, what: str) -> int:
    counts: list[int] = []
    for leaf in leaves(space).values():
        if isinstance(leaf, Box) or not _is_sound(leaf):
            raise ValueError(f"its {what} are not discrete")
        counts += leaf.counts
    return math.prod(counts) if 0 < len(counts) <= action_layout.MAX_ELEMENTS else 0


def _checked_layout(agent: str, actor: Architecture, task: Task, critics: int) -> ActionLayout:
    parts = leaves(task.actions).values()
    if not all(map(_is_sound, parts)) or action_layout.misfit(task.actions):
        raise ValueError("its action space is not one that glueq can use")
    layout = ActionLayout(task.actions)
    if (
        not layout.is_ordered
        or (agent == DDPG and layout.logits)
        or actor.actions != agent_arrays.actor_outputs(agent, layout, critics)
        or (task.action_codes and (layout.reals or layout.counts != [len(task.action_codes)]))
    ):
        raise ValueError(f"its {actor.actions} outputs do not fit its actions")
    return layout


def _branch_reads(branch: Branch, leaf: Leaf) -> bool:
    is_flat = branch.frame_shape == (math.prod(leaf.shape),)
    if not isinstance(leaf, Box):
        return branch.kind == "one_hot" and is_flat and branch.counts == leaf.counts
    if branch.kind != "picture":
        return branch.kind == "vector" and is_flat
    picture = as_picture(leaf)
    if picture is None or len(branch.frame_shape) < 2:
        return False
    if branch.block:
        sides = zip(picture[:2], branch.frame_shape, branch.block, strict=False)
        fits = all(
            side <= kept * block <= side + _MOST_PADDING * block and block <= side
            for side, kept, block in sides
        )
    else:
        fits = branch.frame_shape[:2] in (picture[:2], _RESIZED)
    channels = math.prod(branch.frame_shape[2:])
    is_greyed = picture.channels == 3 and channels == picture.frames
    return fits and (is_greyed or channels == picture.frames * picture.channels)


def _is_sound(leaf: Leaf) -> bool:
    if len(leaf.shape) > _MAX_AXES or min(leaf.shape, default=1) < 1:
        return False
    if isinstance(leaf, Box):
        return bool(leaf.low and leaf.high and _NUMERIC.fullmatch(leaf.dtype))
    return len(leaf.counts) == len(leaf.firsts) == math.prod(leaf.shape) and all(
        count >= 1 and abs(first) + count < 2**63
        for count, first in zip(leaf.counts, leaf.firsts, strict=True)
    )
