"""Adding play to a file of demonstrations as it happens."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from glueq.glue.actions import NumberedActions
from glueq.glue.errors import BadInputError
from glueq.glue.messages import Call
from glueq.glue.spaces import Row, stack_rows
from glueq.storage.demonstrations import (
    BLOCK_BYTES,
    MAX_FILE_BYTES,
    MAX_ROWS,
    SIGNATURE,
    Block,
    DemonstrationFile,
    Header,
    block_rows,
    check_fits,
    pack,
)
from glueq.storage.files import read_limited, write_atomically, writing

FLUSH_SECONDS = 2.0  # the most play that a crash can lose


class Sight(NamedTuple):
    call: Call
    observation: Row
    reward: float
    life_lost: bool
    action: Row  # the one then chosen; empty at an episode's end
    legal: np.ndarray | None

    @staticmethod
    def masks_of(sights: Sequence["Sight"]) -> np.ndarray | None:
        """Rows × actions, in which a row that had no mask allows all. None if no row had one."""
        masks = [each.legal for each in sights]
        if (example := next((mask for mask in masks if mask is not None), None)) is None:
            return None
        return np.array([np.ones_like(example) if mask is None else mask for mask in masks])


class DemonstrationWriter:
    """A context manager that makes the file, or adds to it. However it ends, all is written."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header
        self._actions = NumberedActions(header.task.actions)
        self._waiting: list[Sight] = []
        self._rows = self._size_bytes = 0
        self._written_at = time.monotonic()

    def __enter__(self) -> Self:
        path, header = self._path, self._header
        if not path.exists():
            write_atomically(path, SIGNATURE + pack(header))
        earlier = DemonstrationFile(read_limited(path, MAX_FILE_BYTES), str(path))
        check_fits(earlier.header, str(path), header.task, header.frame_skip)
        for _ in earlier.blocks(header.task):  # what is added to a damaged file could not be read
            pass
        self._rows, self._size_bytes = earlier.rows, earlier.whole_bytes
        if self.is_full:
            raise BadInputError(f"{path} is as large as a file of demonstrations may be")
        return self

    @property
    def is_full(self) -> bool:
        return self._rows >= MAX_ROWS or self._size_bytes > MAX_FILE_BYTES - 2 * BLOCK_BYTES

    def add(self, sight: Sight) -> None:
        self._waiting.append(sight)
        self._rows += 1
        is_large = len(self._waiting) >= block_rows(sight.observation)
        if is_large or time.monotonic() - self._written_at > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        calls, observations, rewards, life_lost, actions, _ = zip(*self._waiting, strict=True)
        numbers = [self._actions.to_numbers(each)[0] if each else 0 for each in actions]
        part = pack(
            Block(
                np.array(calls, np.uint8),
                stack_rows(observations),
                np.array(rewards, np.float64),
                np.array(life_lost, bool),
                np.array(numbers, np.int32),
                Sight.masks_of(self._waiting),
            )
        )
        # After the last whole part, so over whatever a crash or a full disk left of another.
        with writing(self._path), self._path.open("r+b") as file:
            file.seek(self._size_bytes)
            file.write(part)
            file.truncate()
            os.fsync(file.fileno())
        self._size_bytes += len(part)
        self._waiting, self._written_at = [], time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.flush()
