"""Deciding whether, and with which settings, a run folder can be resumed."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glueq.agent.config import ComputeSettings
from glueq.agent.registry import settings_of
from glueq.common import user_code
from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.common.settings import flag, names_in
from glueq.common.terminal import command_line
from glueq.common.user_code import Source, source_file, source_of
from glueq.config.files import checked_stored, saved_settings, with_whole_recipe
from glueq.config.inheritance import game_of_folder
from glueq.config.options import OPTIONS, pick
from glueq.config.resolve import epochs_for_limits, preset_epochs
from glueq.config.schema import AGENT_CODE, PlaceSettings, ProcessSettings
from glueq.experiment.settings import LimitSettings, ScheduleSettings
from glueq.storage import run_folder
from glueq.storage.network_file import NetworkFile, read_network

_LIMITS = names_in(LimitSettings)
_ENDINGS = ("epochs", "target_score", *_LIMITS)
CHANGEABLE = {
    *_ENDINGS,
    *("checkpoint_minutes", "pause", "display_screen", "keep_video"),
    *("tensorboard", "wandb", "mlflow"),
    *names_in(ComputeSettings, ProcessSettings),
    "rom",  # it has many spellings, so the environment's answer is compared instead
}
_CODE_SETTINGS = ("env", "wrapper", *AGENT_CODE)


@dataclasses.dataclass
class Resumption:
    """A run folder that can go on, and the settings with which it does."""

    path: Path
    settings: dict[str, Any]
    specs: dict[str, Any]  # as they are recorded, even where `settings` names the kept copies
    record: dict[str, Any]
    first_network: NetworkFile | None
    finished: bool


def resume_target(place: PlaceSettings) -> Path | None:
    """The run folder or network file that `--resume` stands for."""
    run_dir = Path(place.run_dir)
    if place.resume.lower() == "auto":
        if not place.run_dir:
            raise BadInputError("--resume auto needs --run-dir")
        return run_dir if run_folder.holds_run(run_dir) else None
    if not place.resume:
        return None
    path = Path(place.resume)
    if not path.exists():
        raise BadInputError(f"--resume: there is no run folder or network file {path}")
    if path.is_dir() and place.run_dir and run_dir.resolve() != path.resolve():
        raise BadInputError(f"--resume goes on in {path}, so --run-dir cannot be {run_dir}")
    return path


def plan(path: Path, given: Mapping[str, Any], accept_changed_code: bool) -> Resumption:
    """Check `given` and the user's code against the run at `path`. Nothing is written."""
    if not run_folder.holds_run(path):
        raise _not_resumable(path, given)
    record, config = run_folder.read_record(path), saved_settings(path)
    saved = with_whole_recipe(_used_settings(path) or config)
    given = _edits(path, config, saved) | dict(given)
    settings = {
        name: each for name, each in saved.items() if name in config or name not in CHANGEABLE
    }
    possible = names_in(ScheduleSettings, settings_of(saved["agent"]))
    for name, value in given.items():
        if _may_change(name, value, saved):
            settings[name] = value
        elif name not in saved and (name in possible or not value):
            if value:  # the command that began the run may have had it too
                logger.warning(f"{flag(name)} has no effect in the run in {path}")
        elif not _agrees(name, value, saved.get(name)):
            raise BadInputError(
                f"{flag(name)} {value!s:.200} conflicts with the run in {path}, whose {name} is "
                f"{saved.get(name, 'not set')!s:.200}; leave it out, or start anew with --nn-file"
            )
    if "epochs" not in given and given.keys() & set(_LIMITS):
        settings["epochs"] = _epochs_for_new_limits(saved, settings, bool(record.get("finished")))
    finished = bool(record.get("finished")) and all(
        settings.get(name) == saved.get(name) for name in _ENDINGS
    )
    specs = pick(settings, _CODE_SETTINGS)
    if not finished:
        if saved.get("write") == "logs":
            raise BadInputError(f"--resume needs a checkpoint, but {path} had --write logs")
        located = with_kept_code(path, settings)
        sources = source_files(located)
        changed = run_folder.changed_files(path, sources)
        if changed and not accept_changed_code:
            raise BadInputError(
                f"{changed[0]} has changed since the run began (the original is in "
                f"{path / run_folder.CODE_FOLDER_NAME}); pass --accept-changed-code to use it"
            )
        copies = path.resolve() / run_folder.CODE_FOLDER_NAME
        if any(source.file.is_relative_to(copies) for source in sources.values()):
            logger.warning("a file of your code is gone, so the run folder's copy of it is used")
        settings = located
    first = path / run_folder.FIRST_NETWORK_NAME
    first_network = read_network(first) if settings.get("nn_file") and not finished else None
    return Resumption(path, settings, specs, record, first_network, finished)


def source_files(settings: Mapping[str, Any]) -> dict[str, Source]:
    """The files behind each import path, by the name under which a run folder keeps them."""
    found = ((label, source_of(spec)) for label, spec in _specs(settings).items())
    return {label: source for label, source in found if source is not None}


def with_kept_code(path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each file of code that is gone replaced by its new place or its copy."""
    specs = _specs(settings)
    for label, spec in specs.items():
        kept = run_folder.kept_file(path, label)
        if kept and source_file(spec) is None and not spec.startswith(user_code.EXTERNAL):
            place, name = user_code.split_spec(spec)
            file = _moved_file(path, place, kept) or run_folder.kept_in_project(path, kept)
            specs[label] = f"{file.absolute()}:{name}"
    located = dict(settings) | {name: specs[name] for name in ("env", *AGENT_CODE) if name in specs}
    if "wrapper" in settings:
        located["wrapper"] = [spec for label, spec in specs.items() if label.startswith("wrapper")]
    return located


def _moved_file(run: Path, place: str, kept: Path) -> Path | None:
    """In its project, renamed or moved, around the run or the working folder. Its data are there.

    Only a file that equals the run's copy is taken, so no other code can come in this way.
    """
    if not user_code.is_file(place):
        place = (
            "/" + place.replace(".", "/") + ("/__init__.py" if kept.stem == "__init__" else ".py")
        )
    parts = Path(place).parts[1:]
    for folder in (*run.resolve().parents, Path.cwd()):
        for start in range(len(parts)):
            file = folder.joinpath(*parts[start:])
            with contextlib.suppress(OSError):
                if file.stat().st_uid == kept.stat().st_uid and run_folder.is_same(file, kept):
                    return file
    return None


def _used_settings(path: Path) -> dict[str, Any]:
    used = pick(run_folder.read_used_settings(path), OPTIONS)
    return checked_stored(used, str(path / run_folder.RECORD_NAME))


def _edits(path: Path, config: Mapping[str, Any], used: Mapping[str, Any]) -> dict[str, Any]:
    """What has been changed in the run's `config.toml`. It may be what a flag may change."""
    edits = {}
    for name, value in config.items():
        if value == (was := used.get(name, OPTIONS[name].default)):
            continue
        if not _may_change(name, value, used) and not _agrees(name, value, was):
            raise BadInputError(
                f"{name} = {value!s:.200} in {path / run_folder.CONFIG_NAME} conflicts with the "
                f"run, whose {name} is {was!s:.200}; put it back, or start anew with --nn-file"
            )
        edits[name] = value
    return edits


def _may_change(name: str, value: Any, saved: Mapping[str, Any]) -> bool:
    return name in CHANGEABLE or (name in _CODE_SETTINGS and _same_code(value, saved.get(name)))


def _epochs_for_new_limits(
    saved: Mapping[str, Any], settings: Mapping[str, Any], finished: bool
) -> int:
    """Epochs that the user chose hold, unless they alone ended the run."""
    usual, epochs = preset_epochs(saved["preset"]), int(saved["epochs"])
    if epochs in (usual, epochs_for_limits(saved, usual)):
        return epochs_for_limits(settings, usual)
    is_spent = finished and not any(saved.get(name) for name in _LIMITS)
    return epochs_for_limits(settings, epochs) if is_spent else epochs


def _specs(settings: Mapping[str, Any]) -> dict[str, str]:
    wrappers = {f"wrapper{n}": spec for n, spec in enumerate(settings.get("wrapper", []), 1)}
    return {name: settings[name] for name in ("env", *AGENT_CODE) if settings.get(name)} | wrappers


def _same_code(given: Any, saved: Any) -> bool:
    """The same names, wherever their files now are. The files' contents are compared later."""
    if isinstance(given, list):
        return len(given) == len(saved or []) and all(map(_same_code, given, saved or []))
    return user_code.split_spec(given)[1] == user_code.split_spec(saved or "")[1]


def _agrees(name: str, given: Any, saved: Any) -> bool:
    if name in ("nn_file", "transfer_from", "demonstrations", "guide"):
        return bool(given) == bool(saved)  # it has done its job, and may have moved since
    return given == saved or (name in ("preset", "agent") and given == "auto")


def _not_resumable(path: Path, given: Mapping[str, Any]) -> BadInputError:
    networks = list(run_folder.epoch_networks(path).values())
    if not networks:
        return BadInputError(f"{path} holds no run to resume")
    last, skipped = networks[-1], ""
    try:
        network = read_network(last)
    except BadInputError:
        if len(networks) == 1:
            raise
        # deep_q_rl leaves half a file behind when it is killed while saving.
        last, skipped = networks[-2], f" ({last.name} does not open)"
        network = read_network(last)

    settings = {name: value for name, value in given.items() if name != "nn_file"}
    if network.task is None and not settings.keys() & {"rom", "env"}:
        settings["rom"] = game_of_folder(path.resolve().name) or "GAME"
    words = [
        word
        for name, value in settings.items()
        for each in (value if isinstance(value, list) else [value])
        for word in ([flag(name)] if each is True else [flag(name), each])
    ]
    how = "put its game for GAME in" if settings.get("rom") == "GAME" else "go on with"
    return BadInputError(
        f"{path} has networks but no run of glueq's, and is left untouched{skipped}; {how}: "
        + command_line("train", "--nn-file", last, *words)
    )
