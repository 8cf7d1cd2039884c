"""Each preset is a TOML file of settings here, over the defaults of the settings' groups."""

import tomllib
from importlib import resources
from typing import Any

NAMES = sorted(
    file.name.removesuffix(".toml")
    for file in resources.files(__name__).iterdir()
    if file.name.endswith(".toml")
)


def read_preset(name: str) -> dict[str, Any]:
    """Its file's table, unchecked, over that of the preset which it names as its `base`."""
    table = tomllib.loads(resources.files(__name__).joinpath(f"{name}.toml").read_text("utf-8"))
    base = table.pop("base", None)
    return read_preset(base) | table if base else table
