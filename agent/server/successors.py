"""Watching a network's path, and loading what lands there while the old one goes on playing."""

import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgspec

from glueq.agent.networks import fit
from glueq.agent.server.served import Loaded
from glueq.glue.errors import BadInputError
from glueq.glue.spaces import describe
from glueq.glue.user_code import split_spec
from glueq.storage.agent_arrays import TABULAR
from glueq.storage.network_file import NetworkFile

_LOOK_SECONDS = 0.2


class Successors:
    """`load` reads and opens the file. It runs once at once, and then on a thread of its own."""

    def __init__(
        self, path: Path, load: Callable[[], Loaded], notice: Callable[[str], None]
    ) -> None:
        self._path, self._load, self._notice = path, load, notice
        self._tried = self._stamp()  # first, so that a change while it is read is not missed
        self.first = load()
        self._ready: queue.SimpleQueue[Loaded] = queue.SimpleQueue()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="glueq-successors", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()

    def take(self) -> Loaded | None:
        return None if self._ready.empty() else self._ready.get()

    def _watch(self) -> None:
        seen = self._tried
        while not self._is_over.wait(_LOOK_SECONDS):
            before, seen = seen, self._stamp()
            if seen != before or seen == self._tried:  # a file that still changes is being copied
                continue
            self._tried = seen
            try:
                successor = self._load()
                _check_fits(successor.stored, self.first.stored, self._path)
            except Exception as error:
                self._notice(f"still serving the old network: {error}")
            else:
                self._ready.put(successor)

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _check_fits(new: NetworkFile, old: NetworkFile, path: Path) -> None:
    served = _terms(old)
    for what, value in _terms(new).items():
        if value != served[what]:
            found, wanted = (
                describe(each) if what in ("observations", "actions") else each
                for each in (value, served[what])
            )
            detail = f": {found}, not {wanted}" if found != wanted else ""
            raise BadInputError(f"{path} differs in its {what}{detail}")


def _terms(stored: NetworkFile) -> dict[str, Any]:
    """All that clients and their histories depend on."""
    task, architecture = stored.task, stored.architecture
    return {
        "observations": fit.raw_observation_space(stored),
        "actions": fit.action_space(stored),
        "game": task.name if task and task.action_codes else None,
        "action codes": task and task.action_codes,
        "view of the screen": task and task.applied and msgspec.to_builtins(task.applied),
        "wrappers": task and [split_spec(spec)[1] for spec in task.wrappers],
        "normaliser": fit.normaliser_state(stored) is not None,
        "kind": "a table" if stored.agent == TABULAR else "a network",
        "history length": architecture.history_frames,
        "frames": {
            each.leaf: (each.kind, each.frame_shape, each.block, each.dtype)
            for each in architecture.branches
        },
    }
