"""Wrappers that learn: finding their state, sharing it, freezing it for evaluation, saving it."""

import collections
import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import gymnasium
import numpy as np

from glueq.common import seeding
from glueq.environment.adapters import layers_of
from glueq.glue.messages import Normaliser, State, WrapperReport, WrapperState, as_moments
from glueq.glue.spaces import Columns, as_array
from glueq.storage import user_state

Path: TypeAlias = tuple[str | int, ...]
"""An attribute's name, and then the names, keys and indices within it."""

Values: TypeAlias = dict[Path, tuple[bool, Any]]
"""Each with whether it is a torch tensor, which is kept as an array."""

_MOST_DEPTH = 4
_REHEARSED_STEPS, _MOST_STAND_IN_STEPS = 3, 200
_MOST_ARRAY_BYTES = 16 * 2**20  # a larger one is a data set, too dear to copy for each episode
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_NOT_DATA = ("env", "_metadata", "_cached_spec", "_saved_kwargs", "_update_running_mean")

_FLAG = "update_running_mean"
_PASS_OBSERVATIONS_ON = (
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"),
    *("NormalizeReward", "TransformReward", "ClipReward"),
    *("ClipAction", "RescaleAction", "TransformAction", "DiscretizeAction", "StickyAction"),
)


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
    """The value at a path in an object's attributes."""
    for key in path:
        holder = _parts(holder)[key]
    return holder


def read(layer: Any) -> Values:
    """A copy of a wrapper's data, but for its running moments."""
    return {
        path: (True, as_array(value).copy())
        if hasattr(value, "detach")
        else (False, copy.deepcopy(value))
        for path, value in contents(layer)
        if not is_running_moments(value)
    }


def write(layer: Any, values: Values) -> None:
    """Make these values a wrapper's data. What is no data, such as a file that it opened, stays."""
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
    """The values that differ from the first ones."""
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
    with seeding.global_state_fixed():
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


def watched_layers(layers: list[Any]) -> dict[str, Any]:
    """The layers of an environment that may learn, by name."""
    seen: collections.Counter[str] = collections.Counter()
    watched = {}
    for layer in reversed(layers):
        kind, is_core = type(layer).__name__, layer is layers[-1]
        seen[kind] += 1
        if not (is_core or _is_gymnasiums(layer)) or _moments_in(layer, is_core):
            watched[kind + f"#{seen[kind]}" * (seen[kind] > 1)] = layer
    return watched


class Wrappers:
    """Shares, freezes and saves what one instance's wrappers learn.

    Two kinds learn: one that holds running moments, and a user's own whose attributes make an
    episode depend on earlier episodes. Gymnasium's others begin each one afresh.
    """

    def __init__(self, instance: Any) -> None:
        self._layers = layers_of(instance)
        self._watched = watched_layers(self._layers)
        self.names = tuple(self._watched)
        # The environment itself may hold running moments, but the rest of it is no wrapper's state.
        self._first = {
            name: read(layer)
            for name, layer in self._watched.items()
            if layer is not self._layers[-1]
        }
        self._flags = [(x, getattr(x, _FLAG)) for x in self._watched.values() if hasattr(x, _FLAG)]
        self._holders = {
            "/".join(map(str, (name, *path))): (layer, path)
            for name, layer in self._watched.items()
            for path in _moments_in(layer, layer is self._layers[-1])
        }
        # Those known to learn, with whether that changes the observations.
        self._learners: dict[str, bool] = {}
        for key in self._holders:
            name, _, attribute = key.partition("/")
            is_of_rewards = any(word in attribute.lower() for word in ("ret", "rew"))
            self._learners[name] = self._learners.get(name, False) or not is_of_rewards
        self._episodes = 0
        self._frozen: State | None = None  # the snapshot from which each episode then begins
        self._changes: list[tuple[int, State]] = []  # made from outside, and before which move
        self._shared = self._moments()
        self._load({"moments": self._shared})  # so they are in float64 from the start

    def begin_episode(self) -> None:
        if not self._watched:
            return
        if self._frozen is not None:
            self._load(self._frozen)
        elif self._episodes.bit_count() == 1:
            self._look_for_learners()
        self._episodes += 1
        self._changes = [(0, self._frozen or self._snapshot())]

    def replay(self, move: int) -> None:
        """Do again what was done to the wrappers before this move. The start is move 0."""
        for when, snapshot in self._changes:
            if when == move:
                self._load(snapshot)

    def report(self, env_id: int) -> WrapperReport:
        self._look_for_learners()
        snapshot = self._snapshot()
        observers = [name for name, observes in self._learners.items() if observes]
        packed = {name: _packed(each) for name, each in snapshot["attributes"].items() if each}
        state = WrapperState(snapshot["moments"], packed, observers, self._normaliser(observers))
        return WrapperReport(env_id, state, self._shared)

    def share(self, moments: Columns, next_move: int | None) -> None:
        """Take on merged moments. `next_move` is None if the episode will not be replayed."""
        self._shared = moments
        self._load({"moments": moments})
        if next_move is not None:
            self._changes.append((next_move, {"moments": moments}))

    def adopt(self, state: WrapperState, frozen: bool) -> None:
        """Take on another instance's state, between episodes."""
        learners = dict.fromkeys(state.attributes, False) | dict.fromkeys(state.observers, True)
        self._learners |= {name: x for name, x in learners.items() if name in self._watched}
        attributes = {name: user_state.unpack(each) for name, each in state.attributes.items()}
        snapshot = {"moments": state.moments, "attributes": attributes}
        self._shared = state.moments
        self._freeze(snapshot if frozen else None)
        self._load(snapshot)

    def keep_frozen(self, state: WrapperState) -> None:
        """Freeze an instance that its user steps, so that each `reset` begins from `state`."""
        self.adopt(state, frozen=True)
        outermost = self._layers[0]
        reset: Callable[..., Any] = functools.partial(type(outermost).reset, outermost)

        def reset_frozen(*arguments: Any, **keywords: Any) -> Any:
            self.begin_episode()
            return reset(*arguments, **keywords)

        outermost.reset = reset_frozen

    def get_state(self) -> np.ndarray | None:
        if not self._watched:
            return None
        own = self._episodes, self._learners, self._frozen, self._shared, self._changes
        return _packed((*own, self._snapshot()))

    def set_state(self, packed: np.ndarray | None) -> None:
        if packed is not None:
            self._episodes, learners, frozen, self._shared, self._changes, now = user_state.unpack(
                packed
            )
            self._learners = {name: x for name, x in learners.items() if name in self._watched}
            self._freeze(frozen)
            self._load(now)

    def _freeze(self, snapshot: State | None) -> None:
        self._frozen = snapshot
        for layer, own_choice in self._flags:
            setattr(layer, _FLAG, own_choice and snapshot is None)

    def _look_for_learners(self) -> None:
        for name, first in self._first.items():
            layer = self._watched[name]
            if (
                not (self._learners.get(name) or _is_gymnasiums(layer))
                and changed(read(layer), first)
                and (effect := carried_over(layer, first))
            ):
                self._learners[name] = effect == "observations"

    def _snapshot(self) -> State:
        attributes = {
            name: changed(read(self._watched[name]), first)
            for name, first in self._first.items()
            if name in self._learners
        }
        return {"moments": self._moments(), "attributes": attributes}

    def _load(self, snapshot: State) -> None:
        for name, values in snapshot.get("attributes", {}).items():
            if name in self._first:
                write(self._watched[name], self._first[name] | values)
        for key, (count, mean, variance) in snapshot["moments"].items():
            if key in self._holders:
                running = find(*self._holders[key])
                running.count, running.mean, running.var = count.max(), mean.copy(), variance.copy()

    def _moments(self) -> Columns:
        found = {key: find(*place) for key, place in self._holders.items()}
        return {key: as_moments(each.count, each.mean, each.var) for key, each in found.items()}

    def _normaliser(self, observers: list[str]) -> Normaliser | None:
        """Only if it is the last to change an observation, and nothing else has learnt to."""
        last = next(
            layer
            for layer in self._layers
            if not (_is_gymnasiums(layer) and type(layer).__name__ in _PASS_OBSERVATIONS_ON)
        )
        if type(last) is not gymnasium.wrappers.NormalizeObservation or len(observers) != 1:
            return None
        fits = np.can_cast(np.dtype(last.env.observation_space.dtype), np.float32)
        return Normaliser(f"{observers[0]}/obs_rms", last.epsilon, "float32" if fits else "float64")


def _moments_in(layer: Any, is_core: bool) -> list[Path]:
    found: list[tuple[Path, Any]]
    if is_core:  # which may be large, so only its own attributes are looked at
        found = [((name,), value) for name, value in getattr(layer, "__dict__", {}).items()]
    else:
        found = list(contents(layer))
    return [path for path, value in found if is_running_moments(value)]


def _is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith(("gymnasium.wrappers.", "gym.wrappers."))


def _packed(value: Any) -> np.ndarray:
    return user_state.pack(value, "wrapper")
