"""A ring of records for each copy, in one store a field, and saving them block by block."""

from collections.abc import Callable, Mapping

import numpy as np

from glueq.agent.networks.stacks import Stacks
from glueq.agent.replay.stores import Field, RawStore, Store, make_store
from glueq.glue.messages import State
from glueq.glue.spaces import Columns

_MOST_BLOCK_RECORDS = 512
_MOST_BLOCK_BYTES = 16 * 2**20  # a block is copied several times on its way to the disk


class Rings:
    def __init__(
        self,
        frame_fields: Mapping[str, Field],
        other_fields: Mapping[str, Field],
        copies: int,
        ring_records: int,
    ) -> None:
        # Told of the slots and frames of every write, by whoever keeps a copy on a device.
        self.mirror: Callable[[np.ndarray, Columns], None] | None = None
        self.ring_records, self.slots = ring_records, copies * ring_records
        self.written = np.zeros(copies, np.int64)
        self._leaves = list(frame_fields)
        fields = {**other_fields, **{f"frame/{leaf}": each for leaf, each in frame_fields.items()}}
        self._stores: dict[str, Store] = {
            name: make_store(field, self.slots) for name, field in fields.items()
        }
        self._ages = np.zeros(copies, np.int64)  # of each copy's newest record
        record_bytes = sum(field.raw_bytes for field in fields.values())
        self._block_records = min(max(_MOST_BLOCK_BYTES // record_bytes, 1), _MOST_BLOCK_RECORDS)

    @property
    def size_bytes(self) -> int:
        return sum(store.size_bytes for store in self._stores.values())

    def slot(self, copies: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return copies * self.ring_records + positions % self.ring_records

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The copies and positions of the records now in these slots."""
        copies, offsets = np.divmod(slots, self.ring_records)
        newest = self.written[copies] - 1
        return copies, newest - (newest - offsets) % self.ring_records

    def read(self, field: str, slots: np.ndarray) -> np.ndarray:
        return self._stores[field].read(slots)

    def legal(self, copies: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
        store = self._stores.get("illegal")
        return None if store is None else ~store.read(self.slot(copies, positions))

    def whole_blocks(self) -> list[str]:
        """The runs of records that are complete, and so never change until they are dropped."""
        return [name for name, whole in self._blocks() if whole]

    def dump_block(self, name: str) -> State:
        slots = self._block_slots(name)
        return {field: store.dump(slots) for field, store in self._stores.items()}

    def load_block(self, name: str, content: State) -> None:
        slots = self._block_slots(name)
        for field, values in content.items():
            self._stores[field].load(slots, values)
        if self.mirror:
            self.mirror(slots, self._frames(slots))

    def get_state(self) -> State:
        """All but the whole blocks."""
        any_mask = self.legal(np.zeros(1, int), np.zeros(1, int))
        return {
            "written": self.written.copy(),
            "ages": self._ages.copy(),
            "mask_actions": 0 if any_mask is None else any_mask.shape[1],
            "stores": {name: store.get_state() for name, store in self._stores.items()},
            "blocks": {name: self.dump_block(name) for name, whole in self._blocks() if not whole},
        }

    def set_state(self, state: State) -> None:
        self.written[:], self._ages[:] = state["written"], state["ages"]
        if state["mask_actions"]:
            self._illegal_store(state["mask_actions"])
        for name, store in self._stores.items():
            store.set_state(state["stores"][name])
        for name, content in state["blocks"].items():
            self.load_block(name, content)

    def _frames(self, slots: np.ndarray) -> Stacks:
        return {leaf: self.read(f"frame/{leaf}", slots) for leaf in self._leaves}

    def _illegal_store(self, actions: int) -> Store:
        """Made with the first mask. Its zeros are right for all records before that."""
        if "illegal" not in self._stores:
            self._stores["illegal"] = RawStore(Field((actions,), np.dtype("?")), self.slots)
        return self._stores["illegal"]

    def _blocks(self) -> list[tuple[str, bool]]:
        blocks, size = [], self._block_records
        for copy, written in enumerate(self.written.tolist()):
            oldest = max(written - self.ring_records, 0)
            for aligned in range(oldest - oldest % size, written, size):
                start, stop = max(aligned, oldest), min(aligned + size, written)
                blocks.append((f"{copy}/{start}/{stop}", stop - start == size))
        return blocks

    def _block_slots(self, name: str) -> np.ndarray:
        copy, start, stop = map(int, name.split("/"))
        return self.slot(np.array(copy), np.arange(start, stop))
