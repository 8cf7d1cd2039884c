"""The arguments of `glueq.plot` and `glueq.report`, read as the commands' flags are."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from glueq.common.errors import BadInputError, did_you_mean
from glueq.options import Option

_LISTS = ("curves", "baselines", "statistics")


def read_paths(runs: Sequence[Any]) -> list[Path]:
    """Each is a path, a `Run`, or a collection of them."""
    paths = []
    for each in runs:
        if isinstance(each, str | os.PathLike):
            paths.append(Path(each))
        elif isinstance(each, Iterable) and not isinstance(each, Mapping | bytes):
            paths += read_paths(list(each))
        else:
            raise BadInputError(f"a run is a path or a Run, not {each!r:.60}")
    if not paths:
        raise BadInputError("name at least one run")
    return paths


def read_keywords(keywords: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in options:
            raise BadInputError(f"unknown keyword {name!r}{did_you_mean(name, options)}")
        if name == "label" and isinstance(value, Mapping):
            flags[name] = {str(arm): str(label) for arm, label in value.items()}
        elif name in _LISTS and isinstance(value, list | tuple):
            flags[name] = ",".join(map(str, value))
        elif value is not None:
            flags[name] = options[name].read(value, name)
    return flags
