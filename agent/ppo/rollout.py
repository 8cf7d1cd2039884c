"""The records gathered since PPO last learnt: one for each row of each round, in order of time."""

import numpy as np

from glueq.agent.networks.stacks import Stacks
from glueq.glue.messages import State
from glueq.glue.spaces import Columns

_FRAMES = "frames/"
_PART_BYTES = 64 * 2**20  # in a checkpoint


class Rollout:
    """Every column has the records on its first axis. `copies` and `starts` are always there."""

    def __init__(self) -> None:
        self._parts: list[Columns] = []

    def append(self, stacks: Stacks, legal: np.ndarray | None, **columns: np.ndarray) -> None:
        columns |= {_FRAMES + leaf: stack.swapaxes(0, 1) for leaf, stack in stacks.items()}
        self._parts.append(columns if legal is None else columns | {"legal": legal})

    def take(self) -> tuple[Stacks, Columns]:
        """All the records. Each copy's last stays too, since its action's outcome is to come."""
        columns = self._joined()
        last_of_copy = {copy: index for index, copy in enumerate(columns["copies"].tolist())}
        kept = {name: column[list(last_of_copy.values())] for name, column in columns.items()}
        self._parts = [kept]
        leaves = [name for name in columns if name.startswith(_FRAMES)]
        stacks = {name.removeprefix(_FRAMES): columns.pop(name).swapaxes(0, 1) for name in leaves}
        return stacks, columns

    def get_state(self) -> State:
        columns = self._joined() if self._parts else {}
        return {
            name: np.array_split(np.ascontiguousarray(column), 1 + column.nbytes // _PART_BYTES)
            for name, column in columns.items()
        }

    def set_state(self, state: State) -> None:
        self._parts = (
            [{name: np.concatenate(each) for name, each in state.items()}] if state else []
        )

    def _joined(self) -> Columns:
        parts = self._parts
        if mask := next((part["legal"].shape[1:] for part in parts if "legal" in part), None):
            for part in parts:
                part.setdefault("legal", np.ones((len(part["copies"]), *mask), bool))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
