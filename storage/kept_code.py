"""A run folder's copies of the users' source files.

`code/LABEL/file.py` is the file that a SPEC names. If it imports others of its project, they are
all in `code/LABEL/project/` as well, laid out as they were, under the project's first label.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from glueq.glue.user_sources import Source
from glueq.storage.files import write_atomically, writing

FOLDER_NAME = "code"

_PROJECT = "project"


def keep(run: Path, sources: Mapping[str, Source]) -> None:
    for original, copy in _copies(run, sources):
        with writing(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, original.read_bytes())


def kept_file(run: Path, label: str) -> Path | None:
    return next((run / FOLDER_NAME / label).glob("*.py"), None)


def kept_in_project(run: Path, kept: Path) -> Path:
    """The same file where it can import its neighbours' copies, if there are any."""
    twins = (run / FOLDER_NAME).glob(f"*/{_PROJECT}/**/*.py")
    return next((twin for twin in sorted(twins) if is_same(twin, kept)), kept)


def changed_files(run: Path, sources: Mapping[str, Source]) -> list[Path]:
    pairs = _copies(run, sources)
    changed = (
        original for original, copy in pairs if copy.exists() and not is_same(original, copy)
    )
    return list(dict.fromkeys(changed))


def is_same(one: Path, other: Path) -> bool:
    """Line endings do not count, since they change on the way to another system."""
    return one.read_bytes().splitlines() == other.read_bytes().splitlines()


def _copies(run: Path, sources: Mapping[str, Source]) -> Iterator[tuple[Path, Path]]:
    """Each file, with the place of its copy."""
    projects: dict[Path, Path] = {}
    for label, source in sources.items():
        folder = run / FOLDER_NAME / label
        yield source.file, kept_file(run, label) or folder / source.file.name
        project = projects.setdefault(source.root, folder / _PROJECT)
        for file in (source.file, *source.imported) if source.imported else ():
            yield file, project / file.relative_to(source.root)
