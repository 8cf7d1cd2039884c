"""The data in a wrapper's attributes, and whether it carries over into the next episode."""

import collections
import contextlib
import copy
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import gymnasium
import numpy as np

from glueq.environment import global_generators
from glueq.environment.dialects import layers_of
from glueq.glue.spaces import as_array

Path: TypeAlias = tuple[str | int, ...]
"""An attribute's name, and then the names, keys and indices within it."""

Values: TypeAlias = dict[Path, tuple[bool, Any]]
"""Each with whether it is a torch tensor, which is kept as an array."""

_MOST_DEPTH = 4
_REHEARSED_STEPS, _MOST_STAND_IN_STEPS = 3, 200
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
    parts = _parts(holder)
    for key, value in enumerate(parts) if isinstance(parts, list) else parts.items():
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
    """Make these its data. What is no data, such as a file that it has opened since, stays."""
    now = dict(contents(layer))
    for path, value in now.items():
        parts = _parts(find(layer, path[:-1]))
        if path not in values and isinstance(parts, dict) and not is_running_moments(value):
            del parts[path[-1]]
    for path, (is_tensor, value) in values.items():
        try:
            parts, old = _parts(find(layer, path[:-1])), now.get(path)
        except (LookupError, TypeError):  # it has no place for the value
            continue
        if path not in now and (isinstance(parts, list) or path[-1] in parts):
            continue
        if is_running_moments(old):
            continue
        if not is_tensor:
            parts[path[-1]] = copy.deepcopy(value)
        elif old is None or not hasattr(old, "detach"):
            parts[path[-1]] = sys.modules["torch"].tensor(value)
        elif not np.array_equal(as_array(old), value):
            parts[path[-1]] = old.new_tensor(value)


def changed(now: Values, first: Values) -> Values:
    return {path: each for path, each in now.items() if not _same(each, first.get(path))}


def carried_over(layer: Any, first: Values) -> Literal["observations", "rewards", ""]:
    """What, in a new episode, depends on the data that earlier ones left in the wrapper.

    Two copies of it, one with its `first` data, play around a stand-in for the environment, which
    so is not disturbed. The actions that reach the stand-in count as observations.
    """
    try:
        (seen, rewards), (seen_anew, rewards_anew) = _rehearse(layer), _rehearse(layer, first)
        if not _same(seen, seen_anew):
            return "observations"
        return "" if _same(rewards, rewards_anew) else "rewards"
    except Exception:  # it cannot be copied, or it needs more of the environment
        never_resets = getattr(type(layer), "reset", None) is gymnasium.ObservationWrapper.reset
        return "observations" if never_resets else ""


def _rehearse(layer: Any, values: Values | None = None) -> tuple[list[Any], list[Any]]:
    stand_in = _StandIn(layer.env)
    # Other references to the environment's layers lead to the stand-in too.
    twin = copy.deepcopy(layer, {id(inner): stand_in for inner in layers_of(layer.env)})
    vars(twin).pop("reset", None)  # `keep_frozen`'s, which would reset the original
    if values is not None:
        write(twin, values)
    actions = copy.deepcopy(twin.action_space)
    actions.seed(0)
    with global_generators.fixed():
        seen, rewards = [copy.deepcopy(twin.reset()[0])], []
        with contextlib.suppress(Exception):  # a step may need more, such as a key of `info`
            for _ in range(_REHEARSED_STEPS):
                observation, reward, *_ = twin.step(actions.sample())
                seen.append(copy.deepcopy(observation))
                rewards.append(reward)
    return seen + stand_in.actions, rewards


class _StandIn(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self.observation_space.seed(0)
        self.action_space.seed(0)
        self.np_random = np.random.default_rng(0)
        self.actions: list[Any] = []

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.actions.append(copy.deepcopy(action))
        if len(self.actions) > _MOST_STAND_IN_STEPS:
            raise TimeoutError  # the wrapper waits for something that only the environment gives
        return self.observation_space.sample(), 1.0, False, False, {}


def _parts(holder: Any) -> Any:
    """The dictionary or list in which an object keeps what it holds."""
    if isinstance(holder, dict | list):
        return holder
    is_code = inspect.isroutine(holder) or inspect.isclass(holder) or inspect.ismodule(holder)
    return {} if is_code or isinstance(holder, gymnasium.Space) else getattr(holder, "__dict__", {})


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
