"""States drawn once from the replay, on which the Q-values are followed from test to test."""

from collections.abc import Callable, Mapping

import numpy as np

from glueq.agent.networks.stacks import Stacks
from glueq.agent.replay.history import History
from glueq.agent.replay.sampling import UniformSampler
from glueq.agent.replay.stores import Field, make_store
from glueq.glue.messages import State

HOLD_OUT_STATES = 3200
_BATCH_STATES = 32
_MOST_BYTES = 512 * 2**20  # uncompressed: of larger states, fewer are held out


class HoldOut:
    def __init__(self, frame_fields: Mapping[str, Field], history_frames: int) -> None:
        self.drawn = False
        self._fields, self._history_frames = frame_fields, history_frames
        state_bytes = history_frames * sum(field.raw_bytes for field in frame_fields.values())
        self._make_room(min(max(_MOST_BYTES // state_bytes, 1), HOLD_OUT_STATES))
        self._legal: np.ndarray | None = None

    def draw(self, history: History, random: np.random.Generator) -> None:
        draw = UniformSampler(history, random).draw(self._states)
        if draw is None:
            return
        for batch in self._batches():
            for leaf, stack in history.stacks(draw.copies[batch], draw.positions[batch]).items():
                frames = stack.reshape(-1, *stack.shape[2:])
                self._stores[leaf].write(self._slots[:, batch].ravel(), frames)
        self._legal = history.legal(draw.copies, draw.positions)
        self.drawn = True

    def mean_best_q(self, q_values: Callable[[Stacks], np.ndarray]) -> float:
        values = np.concatenate([q_values(self._stacks(batch)) for batch in self._batches()])
        if self._legal is not None:
            values = np.where(self._legal, values, -np.inf)
        return float(values.max(axis=1).mean())

    def parts(self) -> list[str]:
        """Once drawn, the states never change: one part for each frame of the stack."""
        return [str(age) for age in range(len(self._slots))] if self.drawn else []

    def dump_part(self, name: str) -> State:
        return {leaf: store.dump(self._slots[int(name)]) for leaf, store in self._stores.items()}

    def load_part(self, name: str, content: State) -> None:
        for leaf, store in self._stores.items():
            store.load(self._slots[int(name)], content[leaf])

    def get_state(self) -> State:
        stores = {leaf: store.get_state() for leaf, store in self._stores.items()}
        return {"drawn": self.drawn, "legal": self._legal, "stores": stores, "states": self._states}

    def set_state(self, state: State) -> None:
        self.drawn, self._legal = state["drawn"], state["legal"]
        if self.drawn:
            self._make_room(state.get("states", HOLD_OUT_STATES))
        for leaf, store in self._stores.items():
            store.set_state(state["stores"][leaf])

    def _stacks(self, batch: slice) -> Stacks:
        return {leaf: store.read(self._slots[:, batch]) for leaf, store in self._stores.items()}

    def _batches(self) -> list[slice]:
        return [slice(i, i + _BATCH_STATES) for i in range(0, self._states, _BATCH_STATES)]

    def _make_room(self, states: int) -> None:
        self._states = states
        self._slots = np.arange(self._history_frames * states).reshape(-1, states)
        self._stores = {
            leaf: make_store(field, self._slots.size) for leaf, field in self._fields.items()
        }
