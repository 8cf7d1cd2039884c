"""The data in a wrapper's attributes, and whether it carries over into the next episode."""

import collections
import copy
import inspect
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from glueq.glue.spaces import as_array

Path: TypeAlias = tuple[str | int, ...]
"""An attribute's name, and then the names, keys and indices within it."""

Values: TypeAlias = dict[Path, tuple[bool, Any]]
"""Each with whether it is a torch tensor, which is kept as an array."""

_MOST_DEPTH = 4
_MOST_ARRAY_BYTES = 16 * 2**20  # a larger one is a data set, too dear to copy for each episode
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_NOT_DATA = ("env", "_metadata", "_cached_spec", "_saved_kwargs", "_update_running_mean")


def is_running_moments(value: Any) -> bool:
    """Gymnasium's `RunningMeanStd`, or one of the many copies of it."""
    return type(value).__name__ == "RunningMeanStd" and all(
        isinstance(getattr(value, name, None), np.ndarray | np.generic | float | int)
        for name in ("mean", "var", "count")
    )


def contents(holder: Any, depth: int = _MOST_DEPTH, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The plain data, tensors and running moments in an object, and in the objects in it."""
    for key, value in _items(_parts(holder)):
        if not isinstance(key, str | int) or (not path and key in _NOT_DATA):
            continue
        if is_running_moments(value) or _is_data(value) or hasattr(type(value), "detach"):
            if getattr(value, "nbytes", 0) <= _MOST_ARRAY_BYTES:
                yield (*path, key), value
        elif depth > 1 and not hasattr(type(value), "unwrapped"):  # never into an environment
            yield from contents(value, depth - 1, (*path, key))


def find(holder: Any, path: Path) -> Any:
    for key in path:
        holder = _parts(holder)[key]
    return holder


def read(layer: Any) -> Values:
    """A copy of all but its running moments."""
    return {
        path: (True, as_array(value).copy())
        if hasattr(value, "detach")
        else (False, copy.deepcopy(value))
        for path, value in contents(layer)
        if not is_running_moments(value)
    }


def write(layer: Any, values: Values) -> None:
    """A value is left out if the wrapper has no place for it."""
    for (*outer, key), (is_tensor, value) in values.items():
        try:
            parts = _parts(find(layer, tuple(outer)))
            if not is_tensor:
                parts[key] = copy.deepcopy(value)
            elif not hasattr(old := dict(_items(parts)).get(key), "detach"):
                parts[key] = sys.modules["torch"].tensor(value)
            elif not np.array_equal(as_array(old), value):
                parts[key] = old.new_tensor(value)
        except (LookupError, TypeError):
            continue


def changed(now: Values, first: Values) -> Values:
    return {path: each for path, each in now.items() if not _same(each, first.get(path))}


def carries_over(layer: Any, first: Values) -> bool:
    """Whether an episode's first observation depends on what earlier ones left in the wrapper.

    Two copies of it are reset around a stand-in for the environment, which so is not disturbed.
    """
    observations = []
    try:
        for is_new in (False, True):
            twin = copy.deepcopy(layer, {id(layer.env): _StandIn(layer.env)})
            if is_new:
                for name, *_ in read(twin).keys() - first.keys():
                    if not any(path[0] == name for path in first):
                        vars(twin).pop(name, None)
                write(twin, first)
            result = twin.reset()
            has_info = isinstance(result, tuple) and isinstance(result[-1], dict)
            observations.append(result[0] if has_info else result)
    except Exception:  # it cannot be copied, or it needs more of the environment
        return type(layer).reset is gymnasium.ObservationWrapper.reset
    return not _same(*observations)


class _StandIn(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self.observation_space.seed(0)
        self.np_random = np.random.default_rng(0)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}


def _parts(holder: Any) -> Any:
    """The dictionary or list in which an object keeps what it holds."""
    if isinstance(holder, dict | list):
        return holder
    is_code = inspect.isroutine(holder) or inspect.isclass(holder) or inspect.ismodule(holder)
    return {} if is_code or isinstance(holder, gymnasium.Space) else getattr(holder, "__dict__", {})


def _items(parts: Any) -> Any:
    return enumerate(parts) if isinstance(parts, list) else parts.items()


def _is_data(value: Any, depth: int = _MOST_DEPTH) -> bool:
    kind = type(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.kind in "biuf")
    if kind is dict or kind in _COLLECTIONS:
        items = value.items() if kind is dict else value
        return depth > 0 and all(type(each) is str or _is_data(each, depth - 1) for each in items)
    return value is None or kind in (bool, int, float)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple | collections.deque):
        return len(one) == len(other) and all(map(_same, one, other))
    one, other = as_array(one), as_array(other)
    return bool(np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f"))
