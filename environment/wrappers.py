"""One instance's wrappers that learn: sharing their statistics, freezing them, and saving them."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from glueq.environment import wrapper_data
from glueq.environment.dialects import layers_of
from glueq.glue.messages import State
from glueq.glue.spaces import Columns
from glueq.glue.wrapper_state import Normaliser, WrapperReport, WrapperState, as_moments
from glueq.storage import user_state

_FLAG = "update_running_mean"
_PASS_OBSERVATIONS_ON = (
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"),
    *("NormalizeReward", "TransformReward", "ClipReward"),
    *("ClipAction", "RescaleAction", "TransformAction", "DiscretizeAction", "StickyAction"),
)


def watched_layers(layers: list[Any]) -> dict[str, Any]:
    """Those that may learn, by name."""
    seen: collections.Counter[str] = collections.Counter()
    watched = {}
    for layer in reversed(layers):
        kind, is_core = type(layer).__name__, layer is layers[-1]
        seen[kind] += 1
        if not (is_core or _is_gymnasiums(layer)) or _moments_in(layer, is_core):
            watched[kind + f"#{seen[kind]}" * (seen[kind] > 1)] = layer
    return watched


class Wrappers:
    """Two kinds learn: one that holds running moments, and a user's own whose attributes make an
    episode depend on earlier episodes. Gymnasium's others begin each one afresh.
    """

    def __init__(self, instance: Any) -> None:
        self._layers = layers_of(instance)
        self._watched = watched_layers(self._layers)
        self.names = tuple(self._watched)
        # The environment itself may hold running moments, but the rest of it is no wrapper's state.
        self._first = {
            name: wrapper_data.read(layer)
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

    def report(self, copy: int) -> WrapperReport:
        self._look_for_learners()
        snapshot = self._snapshot()
        observers = [name for name, observes in self._learners.items() if observes]
        packed = {name: _packed(each) for name, each in snapshot["attributes"].items() if each}
        state = WrapperState(snapshot["moments"], packed, observers, self._normaliser(observers))
        return WrapperReport(copy, state, self._shared)

    def share(self, moments: Columns, next_move: int | None) -> None:
        """`next_move` is None if the episode will not be replayed."""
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
        """For an instance that its user steps, whose `reset` then does `begin_episode`."""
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
                and wrapper_data.changed(wrapper_data.read(layer), first)
                and (effect := wrapper_data.carried_over(layer, first))
            ):
                self._learners[name] = effect == "observations"

    def _snapshot(self) -> State:
        attributes = {
            name: wrapper_data.changed(wrapper_data.read(self._watched[name]), first)
            for name, first in self._first.items()
            if name in self._learners
        }
        return {"moments": self._moments(), "attributes": attributes}

    def _load(self, snapshot: State) -> None:
        for name, values in snapshot.get("attributes", {}).items():
            if name in self._first:
                wrapper_data.write(self._watched[name], self._first[name] | values)
        for key, (count, mean, variance) in snapshot["moments"].items():
            if key in self._holders:
                running = wrapper_data.find(*self._holders[key])
                running.count, running.mean, running.var = count.max(), mean.copy(), variance.copy()

    def _moments(self) -> Columns:
        found = {key: wrapper_data.find(*place) for key, place in self._holders.items()}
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


def _moments_in(layer: Any, is_core: bool) -> list[wrapper_data.Path]:
    found: list[tuple[wrapper_data.Path, Any]]
    if is_core:  # which may be large, so only its own attributes are looked at
        found = [((name,), value) for name, value in getattr(layer, "__dict__", {}).items()]
    else:
        found = list(wrapper_data.contents(layer))
    return [path for path, value in found if wrapper_data.is_running_moments(value)]


def _is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith(("gymnasium.wrappers.", "gym.wrappers."))


def _packed(value: Any) -> np.ndarray:
    return user_state.pack(value, "wrapper")
