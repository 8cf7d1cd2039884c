"""Finding the installed package that registers a Gymnasium id, which Gymnasium does not do."""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Iterator
from importlib import metadata

import gymnasium

from glueq.common.errors import BadInputError

_GROUP, _NO_NAMESPACE = "gymnasium.envs", "__root__"


def load_plugins_until(is_registered: Callable[[], object], name: str) -> None:
    """Try the entry points, and then the packages whose `__init__.py` registers that id.

    A plug-in that fails is passed over, unless no other has the id.
    """
    failures = []
    for label, load in _plugins(name):
        try:
            load()
        except Exception as error:
            failures.append(f"{label} ({type(error).__name__}: {error!s:.200})")
        if is_registered():
            return
    if failures:
        raise BadInputError(
            f"Gymnasium has no environment {name!r}, and these plug-ins failed to load: "
            + ", ".join(failures)
        )


def _plugins(name: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """The likeliest first, since each takes a while to import."""
    words = set(re.findall(r"[a-z]+", name.lower()))
    points = [
        point
        for distribution in metadata.distributions()
        for point in distribution.entry_points
        if point.group in (_GROUP, f"{_GROUP}.{_NO_NAMESPACE}")
    ]
    likely = [each for each in points if words & set(re.findall(r"[a-z]+", each.name.lower()))]
    yield from ((each.module, functools.partial(_load, each)) for each in likely)
    for module in _modules_that_register(name):
        yield module, functools.partial(importlib.import_module, module)
    yield from (
        (each.module, functools.partial(_load, each)) for each in points if each not in likely
    )


@functools.cache
def _load(point: metadata.EntryPoint) -> None:
    """As Gymnasium did before 1.0: the entry point's name is the namespace of its ids."""
    before = len(gymnasium.registry)
    register = point.load()
    if callable(register) and len(gymnasium.registry) == before:  # else importing has done it
        has_namespace = point.group == _GROUP and point.name != _NO_NAMESPACE
        namespace = gymnasium.envs.registration.namespace(point.name)
        with namespace if has_namespace else contextlib.nullcontext():
            register()


def _modules_that_register(name: str) -> Iterator[str]:
    """Among the packages that depend on Gymnasium. Their source is only read."""
    stem = re.escape(re.sub(r"(?i)-v\d+$", "", name.strip()))
    quoted_id = re.compile(rf"""(?i)["']{stem}-v\d+["']""".encode())
    for distribution in metadata.distributions():
        if not any(re.match(r"(?i)gymnasium\b", each) for each in distribution.requires or ()):
            continue
        for file in distribution.files or ():
            if file.name == "__init__.py" and all(map(str.isidentifier, file.parent.parts)):
                source = file.read_binary()
                if b"register(" in source and quoted_id.search(source):
                    yield ".".join(file.parent.parts)
