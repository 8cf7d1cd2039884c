"""The two ways to save a user's environment: its episode's seed and actions, and `get_state()`."""

import array
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from glueq.common.seeding import generator_state, set_generator_state
from glueq.common.user_code import call_user
from glueq.environment.adapters import Adapter
from glueq.environment.vector import TimeStep
from glueq.glue.messages import ACTION_MASK, State
from glueq.glue.spaces import Row, Space, leaves, row_of
from glueq.storage import user_state

MAX_REPLAYED_STEPS = 200_000

# What `gymnasium.make` adds, of which only the time limit has any state; and those whose state
# `Wrappers` saves.
_KNOWN_WRAPPERS = (
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker"),
    *("NormalizeObservation", "NormalizeReward"),
)


def fingerprint(time_step: TimeStep) -> int:
    """A CRC-32 of all that an agent is shown. The rest of `info` may hold clocks."""
    scalars = np.array([time_step.reward, time_step.terminal, time_step.truncated])
    checksum = zlib.crc32(scalars.tobytes())
    for part in time_step.observation.values():
        checksum = zlib.crc32(part.tobytes(), checksum)
    if ACTION_MASK in time_step.info:
        checksum = zlib.crc32(np.asarray(time_step.info[ACTION_MASK]).tobytes(), checksum)
    return checksum


class EpisodeRecord:
    """An episode's actions, each with a fingerprint, so that a replay stops where it strays."""

    def __init__(self, actions: Space, first: TimeStep) -> None:
        self._leaves = leaves(actions)
        self._actions = {name: bytearray() for name in self._leaves}
        self._fingerprints = array.array("L", [fingerprint(first)])

    @property
    def steps(self) -> int:
        return len(self._fingerprints) - 1

    def add(self, action: Row, time_step: TimeStep) -> None:
        for name, taken in self._actions.items():
            taken += action[name].tobytes()
        self._fingerprints.append(fingerprint(time_step))

    def get_state(self) -> State:
        return {
            "fingerprints": np.array(self._fingerprints, np.uint32),
            "actions": {
                name: np.frombuffer(bytes(self._actions[name]), leaf.dtype).reshape(
                    self.steps, *leaf.shape
                )
                for name, leaf in self._leaves.items()
            },
        }


def recorded_moves(state: State) -> Iterator[tuple[Row | None, int]]:
    """Each action (None for the start), with the fingerprint of what came of it."""
    for index, expected in enumerate(state["fingerprints"].tolist()):
        yield row_of(state["actions"], index - 1) if index else None, expected


class OwnState:
    """Saves an environment through its own and its wrappers' `get_state()` and `set_state()`."""

    def __init__(self, adapter: Adapter) -> None:
        layers = adapter.layers()
        savers = [i for i, layer in enumerate(layers) if user_state.can_save(layer)]
        # The older gym's wrappers pass get_state() on, and so only seem to have one.
        depths = [i for i in savers if not _forwards(layers[i])] or savers[-1:]
        self._owners = [layers[depth] for depth in depths]  # from the outside in
        self._core = layers[-1]
        self._timers = [layer for layer in layers if _is_timer(layer)]
        # Wrappers outside the owners may hold state of their own, which only a replay rebuilds.
        outside = layers[: depths[0] + _forwards(self._owners[0])] if depths else []
        names = (type(layer).__name__ for layer in outside)
        unsaved = next((name for name in names if name not in _KNOWN_WRAPPERS), None)
        self.is_complete = bool(depths) and unsaved is None
        self.lacking = f"its wrapper {unsaved}" if unsaved else "it"

    def get(self) -> State | None:
        if not self._owners:
            return None
        outermost, *inner = (
            user_state.pack(call_user("environment", owner.get_state), "environment")
            for owner in self._owners
        )
        random = self._np_random()
        return {
            "state": outermost,
            "inner_states": inner,
            "elapsed_steps": [timer._elapsed_steps for timer in self._timers],
            "np_random": random and generator_state(random),
        }

    def set(self, state: State, was_replayed: bool) -> None:
        """What a replay has already brought back is left alone."""
        now = self.get() if was_replayed else None
        if now is None or list(map(bytes, _packed(now))) != list(map(bytes, _packed(state))):
            for owner, packed in reversed(list(zip(self._owners, _packed(state), strict=False))):
                call_user("environment", owner.set_state, user_state.unpack(packed))
        for timer, steps in zip(self._timers, state["elapsed_steps"], strict=False):
            timer._elapsed_steps = steps
        if state["np_random"] and (random := self._np_random()):
            set_generator_state(random, state["np_random"])

    def _np_random(self) -> np.random.Generator | None:
        """Gymnasium's generator, which a `get_state()` easily forgets."""
        random = getattr(self._core, "_np_random", None)
        is_usual = isinstance(getattr(random, "bit_generator", None), np.random.PCG64)
        return random if is_usual else None


def _packed(state: State) -> list[np.ndarray]:
    return [state["state"], *state.get("inner_states", ())]


def _forwards(layer: Any) -> bool:
    return getattr(layer.get_state, "__self__", layer) is not layer


def _is_timer(layer: Any) -> bool:
    return type(layer).__name__ == "TimeLimit" and hasattr(layer, "_elapsed_steps")
