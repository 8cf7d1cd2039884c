"""Discrete action spaces of any shape, numbered from 0 as a Q-network's outputs are."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from glueq.glue.errors import BadInputError
from glueq.glue.spaces import Box, Columns, Space, as_array, describe, leaves, split

MAX_ACTIONS = 65_536


class NumberedActions:
    """Every combination of the space's elements is one action; the last element counts fastest."""

    def __init__(self, space: Space) -> None:
        parts = {name: leaf for name, leaf in leaves(space).items() if not isinstance(leaf, Box)}
        if not parts or len(parts) < len(leaves(space)):
            raise BadInputError(
                f"the Q-learning agent needs discrete actions, but the action space is "
                f"{describe(space)}; wrap the environment to offer a few fixed actions "
                "(--wrapper), or bring an agent that suits it (--agent)"
            )
        self._space = space
        self.counts = [count for leaf in parts.values() for count in leaf.counts]
        self.count = math.prod(self.counts)
        if not 1 <= self.count <= MAX_ACTIONS:
            raise BadInputError(
                f"the action space has {self.count:,} combinations; the Q-learning agent "
                f"handles 1 to {MAX_ACTIONS:,}"
            )
        remaining, self._tables = self.count, {}
        self._place_values: dict[str, np.ndarray] = {}  # of each leaf's elements
        for name, leaf in parts.items():
            elements, place_values = [], []
            for first, count in zip(leaf.firsts, leaf.counts, strict=True):
                remaining //= count
                place_values.append(remaining)
                elements.append(first + np.arange(self.count, dtype=np.int64) // remaining % count)
            self._tables[name] = np.stack(elements, axis=1).reshape(self.count, *leaf.shape)
            self._place_values[name] = np.array(place_values)

    def to_columns(self, numbers: np.ndarray) -> Columns:
        return {name: table[numbers] for name, table in self._tables.items()}

    def to_numbers(self, columns: Columns) -> np.ndarray:
        numbers: Any = 0
        for name, place_values in self._place_values.items():
            offsets = columns[name] - self._tables[name][0]
            numbers += offsets.reshape(-1, len(place_values)) @ place_values
        return numbers

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """Which actions are legal, from a flag for each action or for each element's values."""
        if isinstance(mask, Mapping):
            mask = list(split(self._space, mask, "action mask").values())
        flags = _flatten(mask)
        if flags.dtype != bool:
            # A mask to add to logits, 0 and -inf, would be read the wrong way round.
            if flags.dtype.kind not in "iuf" or ((flags != 0) & (flags != 1)).any():
                raise BadInputError("the action mask must hold only 1 (legal) and 0, or booleans")
            flags = flags.astype(bool)
        if [len(flags)] == self.counts:
            return flags
        if len(flags) == sum(self.counts):
            by_element = np.split(flags, np.cumsum(self.counts)[:-1])
            return functools.reduce(np.logical_and.outer, by_element).ravel()
        if len(flags) != self.count:
            raise BadInputError(
                f"the action mask has {len(flags)} flags, but the action space needs "
                f"{sum(self.counts)}"
            )
        return flags


def _flatten(mask: Any) -> np.ndarray:
    """A copy, since the environment may go on to change its own."""
    try:
        return as_array(mask).flatten()
    except ValueError:  # its parts differ in length
        return np.concatenate([_flatten(part) for part in mask])
