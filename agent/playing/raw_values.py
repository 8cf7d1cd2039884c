"""Between the values that users' programs hold and the rows that a player takes and gives."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from glueq.agent.networks import fit
from glueq.glue import frames
from glueq.glue.actions import NumberedActions
from glueq.glue.errors import BadInputError
from glueq.glue.spaces import Box, Columns, Leaf, Row, as_array, from_row, leaves, row_of, to_row
from glueq.storage.network_file import NetworkFile

_MOST_ROWS_A_COLUMN = 16  # cropping keeps the proportions, so a sliver would grow without bound


class RawValues:
    def __init__(self, stored: NetworkFile) -> None:
        self._stored = stored
        self._observations = fit.raw_observation_space(stored)
        self._actions = fit.action_space(stored)
        self._normaliser = fit.normaliser_state(stored)
        self._leaves = leaves(self._observations)

    def observation(self, observation: Any) -> Row:
        """Checked against the space. For Atari, it is an RGB or grey screen of any size."""
        row = to_row(self._observations, self._shrunk(observation), "observation")
        for name, leaf in self._leaves.items():
            check_values(row[name][np.newaxis], leaf, "observation")
        return {"": self._normaliser.normalise(row[""])} if self._normaliser else row

    def mask(self, action_mask: Any) -> np.ndarray:
        return self._numbered_actions.flatten_mask(action_mask)

    def action(self, actions: Columns, row: int) -> Any:
        return from_row(self._actions, row_of(actions, row))

    @functools.cached_property
    def _numbered_actions(self) -> NumberedActions:
        return NumberedActions(self._actions)

    def _shrunk(self, observation: Any) -> Any:
        """What the Atari environment's process would have made of a screen."""
        task = self._stored.task
        if task and task.applied is None:
            return observation
        if self._observations == frames.FRAME_SPACE:
            return self._frame(observation)
        has_screen = self._leaves.get("screen") == frames.FRAME_SPACE
        if has_screen and isinstance(observation, Mapping):  # with the RAM beside it
            screen = observation.get("screen")
            if screen is not None and np.shape(screen) != frames.FRAME_SPACE.shape:
                return {**observation, "screen": self._frame(screen)}
        return observation

    def _frame(self, observation: Any) -> np.ndarray:
        task = self._stored.task
        screen = as_array(observation)
        if screen.dtype != np.uint8 or screen.ndim < 2 or screen.shape[2:] not in ((), (3,)):
            raise BadInputError(
                f"the observation must be one RGB or grey screen of bytes, not {screen.dtype} "
                f"{screen.shape}"
            )
        rows, columns = screen.shape[:2]
        if not 0 < rows <= _MOST_ROWS_A_COLUMN * columns:
            raise BadInputError(f"the observation, of {rows}×{columns} pixels, is no screen")
        screen = frames.to_grey(screen) if screen.ndim == 3 else screen
        if screen.shape == frames.FRAME_SPACE.shape:
            return screen
        method = task.applied.resize_method if task and task.applied else None
        return frames.resize(screen, method or self._stored.settings.get("resize_method", "scale"))


def check_values(column: np.ndarray, leaf: Leaf, what: str) -> None:
    if not isinstance(leaf, Box):
        offsets = column.reshape(len(column), -1) - leaf.firsts
        if ((offsets < 0) | (offsets >= leaf.counts)).any():
            raise BadInputError(f"the {what} holds a value outside the observation space")
    elif column.dtype.kind == "f" and not np.isfinite(column).all():
        raise BadInputError(f"the {what} holds NaN or infinity")
