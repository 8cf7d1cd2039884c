"""Files that the user asked for by name, which land whole or not at all."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from glueq.common.errors import BadInputError
from glueq.storage.files import PARTIAL_SUFFIX, writing


def check_output(path: Path, suffixes: Collection[str]) -> str:
    """Returns the file's suffix in lower case. Call it before the work that the file is to hold."""
    if path.suffix.lower() not in suffixes:
        raise BadInputError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise BadInputError(f"cannot write {path}: it is a folder")
    return path.suffix.lower()


@contextlib.contextmanager
def landing(path: Path) -> Iterator[Path]:
    """Gives a name to write to. If that file exists once the block ends well, it becomes `path`."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with writing(path):
            if partial.exists():
                partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_output(path: Path, content: bytes) -> None:
    with landing(path) as partial, writing(path):
        partial.write_bytes(content)
