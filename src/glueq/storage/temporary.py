"""Private temporary folders. Making one also removes those whose makers were killed."""

import contextlib
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from glueq.storage.locks import is_held, locked

_PREFIX = "glueq-"
_LOCK_NAME = "owner.lock"  # it becomes free when the folder's maker dies
# This file appears once the lock is held, so that no folder is taken while new. It names the host,
# since hosts that share a temporary folder may not see one another's locks.
_LOCKED_NAME = "locked"


@contextlib.contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """A folder that only its owner may enter, removed after the block."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with locked(folder / _LOCK_NAME):
            (folder / _LOCKED_NAME).write_bytes(platform.node().encode())
            _remove_abandoned(beside=folder)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(beside: Path) -> None:
    for other in beside.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            is_ours = other.lstat().st_uid == beside.stat().st_uid and not other.is_symlink()
            is_local = is_ours and (other / _LOCKED_NAME).read_bytes() == platform.node().encode()
            if is_local and other != beside and not is_held(other / _LOCK_NAME):
                shutil.rmtree(other)
