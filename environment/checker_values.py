"""The observations as the environment gives them, against the spaces that it declares."""

import math
import time

import numpy as np

from glueq.environment.checker_findings import Finding, called
from glueq.environment.dialects import Step
from glueq.glue.messages import ACTION_MASK
from glueq.glue.spaces import Box, Space, as_array, leaves, split


class ValueWatch:
    """Sees each step before glueq converts it. What cannot be converted is refused there."""

    def __init__(self, space: Space) -> None:
        self.seconds = 0.0  # spent here, and so not by the environment
        self._space = space
        self._boxes = {name: leaf for name, leaf in leaves(space).items() if isinstance(leaf, Box)}
        self._bounds = {name: _bounds(box) for name, box in self._boxes.items()}
        self._previous: dict[str, tuple[np.ndarray, bytes]] = {}
        self._found: dict[tuple[str, str], Finding] = {}  # the first of each kind, for each leaf

    def __call__(self, step: Step) -> None:
        began = time.perf_counter()
        parts = split(self._space, step.observation, "environment's observation")
        for name, box in self._boxes.items():
            try:
                value = as_array(parts[name])
            except ValueError:
                continue
            if value.dtype.kind in "biuf" and value.size == math.prod(box.shape):
                if isinstance(parts[name], np.ndarray):
                    self._check_array(name, box, value)
                self._check_bounds(name, value.ravel())
        self.seconds += time.perf_counter() - began

    def findings(self) -> list[Finding]:
        found = list(self._found.values()) or [
            Finding("ok", "spaces", "every observation fits its space")
        ]
        for name in leaves(self._space):
            if name.rpartition("/")[2] == ACTION_MASK:
                text = f"{called(name)} is only an input: it forbids nothing"
                found.append(Finding("warning", "masks", text, 'put it in info["action_mask"]'))
        return found

    def _check_array(self, name: str, box: Box, value: np.ndarray) -> None:
        if value.dtype != box.dtype:
            text = f"{called(name)} is {value.dtype}, but its space says {box.dtype}"
            change = f"return it as {box.dtype}; until then glueq converts it"
            self._found.setdefault((name, "dtype"), Finding("note", "spaces", text, change))
        earlier, content = self._previous.get(name, (None, b""))
        if earlier is not None and earlier.tobytes() != content:
            text = f"{called(name)} is one array, overwritten at each step"
            change = "return a copy; glueq takes its own, but other code may not"
            self._found.setdefault((name, "reused"), Finding("note", "spaces", text, change))
        self._previous[name] = value, value.tobytes()

    def _check_bounds(self, name: str, values: np.ndarray) -> None:
        low, high = self._bounds[name]
        # The bounds were rounded to the space's type, so the values must be too.
        dtype = np.dtype(self._boxes[name].dtype)
        with np.errstate(over="ignore"):
            values = values.astype(dtype) if dtype.kind == "f" else values
        outside = np.flatnonzero(((values < low) | (values > high)) & np.isfinite(values))
        if len(outside):
            index = outside[0]
            text = (
                f"{called(name)} held {values[index]:g} at index {index}, outside its space's "
                f"{low[index]:g} to {high[index]:g}"
            )
            change = "widen the bounds or clip the value"
            self._found.setdefault((name, "bounds"), Finding("warning", "spaces", text, change))


def _bounds(box: Box) -> tuple[np.ndarray, np.ndarray]:
    size = math.prod(box.shape)
    return np.broadcast_to(box.low, size), np.broadcast_to(box.high, size)
