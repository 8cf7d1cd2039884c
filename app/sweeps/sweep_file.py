"""A sweep's TOML file: common settings at the top, then an `[arms.NAME]` table for each arm."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glueq.common.errors import BadInputError, did_you_mean
from glueq.storage.config_file import by_setting_name, read_config
from glueq.sweeps.choices import NOT_IN_A_SWEEP, SWEEP_OPTIONS, Actions, swept_options

MAX_NAME_CHARACTERS = 100

_PLURALS = {"seeds": "seed", "roms": "rom", "games": "rom", "envs": "env"}


@dataclasses.dataclass
class SweepFile:
    own: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `SweepSettings`
    common: Actions = dataclasses.field(default_factory=dict)
    arms: dict[str, Actions] = dataclasses.field(default_factory=dict)


def read_sweep_file(path: Path) -> SweepFile:
    table = read_config(path)
    if not table:
        raise BadInputError(f"{path} has no settings and no arms")
    arms = table.pop("arms", {})
    if not isinstance(arms, dict):
        raise BadInputError(f"in {path}, each arm is a table of its own, headed [arms.NAME]")
    own = {
        name: option.read(table.pop(name), f"{name} in {path}")
        for name, option in SWEEP_OPTIONS.items()
        if name in table
    }
    return SweepFile(
        own,
        _read_choices(table, str(path)),
        {name: _read_arm(name, settings, path) for name, settings in arms.items()},
    )


def _read_arm(name: str, table: Any, path: Path) -> Actions:
    if not isinstance(table, dict):
        raise BadInputError(f"{name!r} under [arms] in {path} is no arm; head each [arms.NAME]")
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_CHARACTERS):
        raise BadInputError(
            f"an arm's name is 1 to {MAX_NAME_CHARACTERS} printable characters, but {path} has "
            f"{name!r:.120}"
        )
    source = f"the arm {name!r} of {path}"
    return _read_choices(by_setting_name(table, source), source)


def _read_choices(table: Mapping[str, Any], source: str) -> Actions:
    options, choices = swept_options(in_file=True), {}
    for key, value in table.items():
        name = _PLURALS.get(key, key)
        if name in choices:
            raise BadInputError(f"{source} sets {name} twice")
        if name in NOT_IN_A_SWEEP:
            raise BadInputError(f"a sweep takes no {name}, as in {source}: {NOT_IN_A_SWEEP[name]}")
        if name in SWEEP_OPTIONS:
            raise BadInputError(f"{name} is the whole sweep's; move it from {source} to the top")
        if name not in options:
            hint = did_you_mean(name, [*options, *SWEEP_OPTIONS, *_PLURALS])
            if isinstance(value, dict) or name == "arm":
                hint = '; an arm is headed [arms.NAME], or [arms."NAME"] if the name has a dot'
            raise BadInputError(f"unknown setting {key!r} in {source}{hint}")
        choices[name] = options[name].read(value, f"{key} in {source}")
    return choices
