"""Private temporary folders. Making one also removes those whose makers were killed."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = "glueq-"
_LOCK_NAME = "owner.lock"  # the system frees it when the folder's maker dies
_LOCKED_NAME = "locked"  # appears once the lock is held, so that no folder is taken while new


@contextlib.contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """A folder that only its owner may enter, removed after the block."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with filelock.FileLock(folder / _LOCK_NAME, thread_local=False):
            (folder / _LOCKED_NAME).touch()
            _remove_abandoned(beside=folder)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(beside: Path) -> None:
    for other in beside.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # filelock.Timeout is one
            is_ours = other.lstat().st_uid == beside.stat().st_uid and not other.is_symlink()
            if is_ours and other != beside and (other / _LOCKED_NAME).exists():
                with filelock.FileLock(other / _LOCK_NAME, blocking=False):
                    pass
                shutil.rmtree(other)
