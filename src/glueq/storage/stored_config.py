"""A run's `config.toml`: its whole flat settings, under a header that says what the file is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glueq.common.errors import BadInputError
from glueq.storage import migrations
from glueq.storage.config_file import read_config, write_config
from glueq.storage.files import check_version

CONFIG_NAME = "config.toml"
FORMAT = "glueq-config"
VERSION = 2


def write_stored_config(path: Path, settings: Mapping[str, Any]) -> None:
    """Write every setting that is in force in a run."""
    write_config(path, {"format": FORMAT, "version": VERSION, **settings})


def read_stored_config(path: Path) -> dict[str, Any]:
    """Return the settings of a file that glueq wrote, in the present form but unchecked."""
    return _settings_in(read_config(path), path)


def read_config_file(path: Path) -> tuple[dict[str, Any], bool]:
    """Return the settings of a user's file or of a stored config, and whether it is the latter."""
    table = read_config(path)
    is_stored = "format" in table or migrations.is_unlabelled_config(table)
    if not is_stored:
        return table, False
    migrations.warn_of_what_a_new_run_lacks(table, path)
    return _settings_in(table, path), True


def _settings_in(table: dict[str, Any], path: Path) -> dict[str, Any]:
    if (named := table.pop("format", FORMAT)) != FORMAT:
        raise BadInputError(f"{path} has the format {named!r:.60}, but a run's config has {FORMAT}")
    version = table.pop("version", migrations.UNLABELLED_VERSION)
    check_version(path, "config", version, VERSION)
    return migrations.upgrade_settings(table, version)
