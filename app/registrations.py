"""Code that the calling program knows and a fresh process would not: Gymnasium ids above all."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Mapping
from typing import Any

from glueq.common.user_code import split_spec
from glueq.settings import AGENT_CODE


def only_here(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings whose SPECs no other process can load, so that their role must run in this."""
    found = {}
    for name in ("env", "wrapper", *AGENT_CODE):
        given = settings.get(name) or []
        specs = [given] if isinstance(given, str) else given
        if any(split_spec(spec)[0] == "__main__" for spec in specs):
            found[name] = given
    is_spread = settings.get("env_processes", 0) > 1
    if as_json(settings.get("env", ""), imports_classes=is_spread) is None:
        found["env"] = settings["env"]
    return found


def as_json(env: str, imports_classes: bool = True) -> str | None:
    """This process's registration of the id: empty if it has none, None if it cannot travel.

    A class travels by its name, which is a last resort: the program may have changed it.
    """
    if not env or "gymnasium" not in sys.modules:
        return ""
    from gymnasium.envs.registration import EnvSpec, registry

    from glueq.environment.factory import find_id

    if (id_ := find_id(env)) is None:
        return ""
    entry_point: Any = registry[id_].entry_point
    if imports_classes and hasattr(entry_point, "__qualname__"):
        entry_point = f"{entry_point.__module__}:{entry_point.__qualname__}"
    if isinstance(entry_point, str) and not re.search("^__main__:|<", entry_point):
        spec = dataclasses.replace(registry[id_], entry_point=entry_point, vector_entry_point=None)
        with contextlib.suppress(TypeError, ValueError):
            if EnvSpec.from_json(text := spec.to_json()) == spec:  # JSON has no tuples, say
                return text
    return None


def take_over(registration: str) -> None:
    from gymnasium.envs.registration import EnvSpec, registry

    spec = EnvSpec.from_json(registration)
    registry[spec.id] = spec
