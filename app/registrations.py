"""Code that the calling program knows and a fresh process would not: Gymnasium ids above all."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from glueq.glue.user_code import split_spec
from glueq.settings import AGENT_CODE


def only_here(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings whose SPECs no other process can load, so that their role must run in this."""
    found = {}
    for name in ("env", "wrapper", *AGENT_CODE):
        given = settings.get(name) or []
        specs = [given] if isinstance(given, str) else given
        if any(split_spec(spec)[0] == "__main__" for spec in specs):
            found[name] = given
    if as_json(settings.get("env", "")) is None:
        found["env"] = settings["env"]
    return found


def as_json(env: str) -> str | None:
    """This process's registration of the id: empty if it has none, None if it cannot travel."""
    if not env or "gymnasium" not in sys.modules:
        return ""
    from gymnasium.envs.registration import EnvSpec, registry

    from glueq.environment.factory import find_id

    if (id_ := find_id(env)) is None:
        return ""
    spec = dataclasses.replace(registry[id_], vector_entry_point=None)
    if isinstance(spec.entry_point, str) and not spec.entry_point.startswith("__main__:"):
        with contextlib.suppress(TypeError, ValueError):
            if EnvSpec.from_json(text := spec.to_json()) == spec:  # JSON has no tuples, say
                return text
    return None


def take_over(registration: str) -> None:
    from gymnasium.envs.registration import EnvSpec, registry

    spec = EnvSpec.from_json(registration)
    registry[spec.id] = spec
