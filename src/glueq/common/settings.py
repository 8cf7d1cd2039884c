"""The vocabulary in which each role declares its settings.

A setting is a field of a `Settings` struct. Its name is the flag, the TOML key and the Python
keyword; its `Meta` gives the help text and the allowed range.
"""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from glueq.common.errors import BadInputError


class Settings(msgspec.Struct, kw_only=True, frozen=True):
    """A frozen group of settings. A subclass's docstring is its heading in `--help`."""

    @classmethod
    def take_from(cls, values: Mapping[str, Any]) -> Self:
        """This struct's share of a run's flat settings."""
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise BadInputError(f"a setting is not valid: {error}") from None


def about(description: str, **limits: Any) -> msgspec.Meta:
    """A setting's help text and limits, for its `Annotated` type."""
    return msgspec.Meta(description=description, **limits)


def flag(name: str) -> str:
    """A setting's name as its flag: `frame_skip` -> `--frame-skip`."""
    return "--" + name.replace("_", "-")
