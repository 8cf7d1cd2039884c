"""Between the batches that users hold, in their spaces' terms, and the replay buffer's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from glueq.agent.batch import Batch
from glueq.agent.deploy.api import check_values
from glueq.agent.networks.preprocessing import Preprocessor, Stacks, to_arrays
from glueq.common.errors import BadInputError
from glueq.glue.messages import Task
from glueq.glue.spaces import (
    Box,
    Columns,
    Dict,
    Leaf,
    NumberedActions,
    Space,
    Tuple,
    as_array,
    leaves,
    split,
    to_row,
)
from glueq.storage.architecture import Architecture

_NEEDED = "observations", "actions", "rewards", "next_observations", "terminated"
_OPTIONAL = "discounts", "next_action_masks"


class Translation:
    """Converts between users' batches, in their spaces' terms, and the replay buffer's."""

    def __init__(self, task: Task, architecture: Architecture) -> None:
        self._task, self.actions = task, NumberedActions(task.actions)
        self._architecture = architecture
        self._branches = {branch.leaf: branch for branch in architecture.branches}
        self._make_frames = Preprocessor(task.observations, architecture)
        self._make_leafs_frames = {
            branch.leaf: Preprocessor(task.observations, replace(architecture, branches=(branch,)))
            for branch in architecture.branches
        }

    def frame(self, observation: Any, what: str) -> Columns:
        """One observation, as a batch of one."""
        return self._make_frames(_one(self._task.observations, observation, what))

    def action_number(self, action: Any) -> np.ndarray:
        return self.actions.to_numbers(_one(self._task.actions, action, "action"))

    def reward(self, reward: Any) -> float:
        return float(_one(Box((), "float32"), reward, "reward")[""][0])

    def weights(
        self, given: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, np.ndarray]:
        for name in given.keys() - shapes.keys():
            raise BadInputError(f"the network has no {name!r}; its weights are {', '.join(shapes)}")
        return {
            name: _one(Box(shapes[name], "float32"), array, name)[""][0]
            for name, array in given.items()
        }

    def stacks(self, observations: Any, what: str) -> Stacks:
        """Images may also be as `to_user` gives them."""
        space, frames = self._task.observations, {}
        parts = split(space, observations, what)
        for name, leaf in leaves(space).items():
            column, branch = _array(parts[name], what), self._branches[name]
            is_prepared = (
                column.dtype == branch.frame_dtype and column.shape[1:] == branch.frame_shape
            )
            if branch.kind != "picture" or not is_prepared:
                column = self._make_leafs_frames[name]({name: _column(leaf, column, what)})[name]
            else:
                _check(column, leaf, f"batch of {what}")
            frames[name] = np.array(column[np.newaxis])
        if len({each.shape[1] for each in frames.values()}) > 1:
            raise BadInputError(f"the parts of the {what} differ in length")
        return frames

    def from_user(self, batch: Any, discount: float) -> Batch[np.ndarray]:
        if not isinstance(batch, Mapping) or not {*_NEEDED} <= batch.keys() <= {
            *_NEEDED,
            *_OPTIONAL,
        }:
            raise BadInputError(
                f"a batch is a dictionary of {', '.join(_NEEDED)} and, if you like, "
                + " and ".join(_OPTIONAL)
            )
        now, following = (self.stacks(batch[n], n) for n in ("observations", "next_observations"))
        parts = split(self._task.actions, batch["actions"], "actions")
        actions = {
            name: _column(leaf, _array(parts[name], "actions"), "actions")
            for name, leaf in leaves(self._task.actions).items()
        }
        numbers = {
            name: _column(Box((), "float32"), _array(batch[name], name), name)
            for name in ("rewards", "terminated", "discounts")
            if name in batch
        }
        masks = batch.get("next_action_masks")
        legal = None if masks is None else np.array([self.legal(each) for each in masks])
        columns = [*(each[0] for each in (*now.values(), *following.values())), *actions.values()]
        columns += [*numbers.values(), *([] if legal is None else [legal])]
        if len({len(each) for each in columns}) > 1:
            raise BadInputError("the batch's entries differ in length")
        discounts = numbers.get("discounts", np.float32(discount)) * (numbers["terminated"] == 0)
        states, next_states = (to_arrays(self._architecture, each) for each in (now, following))
        return Batch(
            states,
            self.actions.to_numbers(actions),
            numbers["rewards"],
            discounts,
            next_states,
            legal,
        )

    def to_user(self, transitions: Batch[np.ndarray], reward_scale: float) -> dict[str, Any]:
        batch = {
            "observations": self._observations(transitions.states),
            "actions": _nested(self._task.actions, self.actions.to_columns(transitions.actions)),
            "rewards": transitions.rewards * np.float32(reward_scale),
            "next_observations": self._observations(transitions.next_states),
            "terminated": transitions.discounts == 0,
            "discounts": transitions.discounts.copy(),
        }
        if transitions.legal_next is not None:
            batch["next_action_masks"] = transitions.legal_next.copy()
        return batch

    def legal(self, mask: Any) -> np.ndarray:
        """A last observation may allow nothing, but its best value must be finite."""
        flags = self.actions.flatten_mask(mask)
        return flags | ~flags.any()

    def _observations(self, states: list[np.ndarray]) -> Any:
        by_leaf, columns = dict(zip(self._branches, states, strict=True)), {}
        for name, leaf in leaves(self._task.observations).items():
            frames = by_leaf[name][:, 0].copy()
            if self._branches[name].kind != "picture":
                frames = frames if isinstance(leaf, Box) else frames + leaf.firsts
                frames = frames.reshape(-1, *leaf.shape).astype(leaf.dtype)
            columns[name] = frames
        return _nested(self._task.observations, columns)


def _one(space: Space, value: Any, what: str) -> Columns:
    columns = {name: array[np.newaxis] for name, array in to_row(space, value, what).items()}
    for name, leaf in leaves(space).items():
        _check(columns[name], leaf, what)
    return columns


def _array(values: Any, what: str) -> np.ndarray:
    try:
        return as_array(values)
    except ValueError:
        raise BadInputError(f"the {what} differ in shape") from None


def _column(leaf: Leaf, values: np.ndarray, what: str) -> np.ndarray:
    if not values.ndim or not len(values) or values.shape[1:] != leaf.shape:
        wanted = "×".join(map(str, ("B", *leaf.shape)))
        raise BadInputError(f"the {what} must have the shape {wanted}, not {values.shape}")
    column = to_row(Box(values.shape, leaf.dtype), values, f"batch of {what}")[""]
    _check(column, leaf, f"batch of {what}")
    return column


def _check(column: np.ndarray, leaf: Leaf, what: str) -> None:
    try:
        check_values(column, leaf, what)
    except BadInputError as error:  # which speaks of observations alone
        raise BadInputError(str(error).replace("the observation space", "its space")) from None


def _nested(space: Space, columns: Columns, path: str = "") -> Any:
    if isinstance(space, Dict):
        return {key: _nested(part, columns, f"{path}{key}/") for key, part in space.parts.items()}
    if isinstance(space, Tuple):
        return tuple(_nested(part, columns, f"{path}{i}/") for i, part in enumerate(space.parts))
    return columns[path.removesuffix("/")]
