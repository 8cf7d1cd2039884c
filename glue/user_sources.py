"""The files behind a SPEC, found without running any of them."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from glueq.glue.user_code import EXTERNAL, is_file, package_top, split_spec

_INSTALLED = {"site-packages", "dist-packages"}


class Source(NamedTuple):
    file: Path
    root: Path  # the folder from which it, or its package, is imported
    imported: list[Path]  # the files under `root` that it imports, directly or not


def source_file(spec: str) -> Path | None:
    return located[0] if (located := _locate(spec)) else None


def source_of(spec: str) -> Source | None:
    """An installed package's other files are not followed, and nor is an import by a call."""
    if (located := _locate(spec)) is None:
        return None
    file, root = located
    found = [file]
    if _INSTALLED.isdisjoint(root.parts):
        for each in found:  # which grows meanwhile
            new = dict.fromkeys(_imported_by(each, root, beside=file.parent))
            found += [path for path in new if path not in found]
    return Source(file, root, found[1:])


def _locate(spec: str) -> tuple[Path, Path] | None:
    place = split_spec(spec)[0]
    if is_file(place):
        file = Path(place).resolve()
        return (file, package_top(file).parent) if file.is_file() else None
    for folder in (*sys.path, ".") if place and not spec.startswith(EXTERNAL) else ():
        root = Path(folder).resolve()
        if module := _module_file(root.joinpath(*place.split("."))):
            return module, root
    return None


def _imported_by(file: Path, root: Path, beside: Path) -> Iterator[Path]:
    names = [(root, list(file.parent.relative_to(root).parts))]  # its own packages
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # importing it will say so
        nodes = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for folder in file.parents[level - 1 : level] if level else (beside, root):
                dotted = (f"{module}.{each.name}" if module else each.name for each in node.names)
                names += [(folder, name.split(".")) for name in dotted]
    for folder, parts in names:
        for depth in range(1, len(parts) + 1):
            module_file = _module_file(folder.joinpath(*parts[:depth]))
            if module_file is not None and module_file.is_relative_to(root):
                yield module_file


def _module_file(stem: Path) -> Path | None:
    return next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)
