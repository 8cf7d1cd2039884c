"""Telling from an object's methods which interface it was written for."""

from typing import Any

from glueq.environment.classic_dialect import ClassicDialect
from glueq.environment.dialects import Dialect, GlueqDialect, GymDialect
from glueq.glue.errors import BadInputError
from glueq.glue.interfaces import Environment

_DIALECT_BY_METHOD: dict[str, type[Dialect]] = {
    "env_start": ClassicDialect,  # first, since such a class may have a reset() of its own
    "reset": GymDialect,
    "start": GlueqDialect,
}


def is_environment(value: Any) -> bool:
    """An instance, as opposed to a class or a function that makes one."""
    return not isinstance(value, type) and any(hasattr(value, name) for name in _DIALECT_BY_METHOD)


def dialect_of(instance: Any, name: str) -> Dialect:
    if isinstance(instance, Environment):  # whatever its other methods are called
        return GlueqDialect(instance)
    for method, dialect in _DIALECT_BY_METHOD.items():
        if callable(getattr(instance, method, None)):
            return dialect(instance)
    raise BadInputError(
        f"{name} gave {instance!r:.60}, which is no environment: it has none of the methods "
        + ", ".join(_DIALECT_BY_METHOD)
    )
