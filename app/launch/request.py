"""What the user asked for, checked as far as it can be before any role starts."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glueq.agent.registry import DEFAULT, entry_of
from glueq.common import user_code
from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.common.settings import flag
from glueq.config import inheritance
from glueq.config.inheritance import completed
from glueq.config.options import is_a_runs_config, names_in, pick, read_settings
from glueq.config.resolve import hiding, preset_values
from glueq.config.schema import AGENT_CODE, PlaceSettings, ProcessSettings, TaskSettings
from glueq.environment import settings as atari_ids
from glueq.launch import resume
from glueq.storage import agent_files, run_folder
from glueq.storage.config_file import read_config
from glueq.storage.network_file import NetworkFile, or_shipped, read_network, resolve_network_path

_TRANSFER = ("transfer_from", "transfer_layers", "freeze_transferred", "rotate_kernels")


@dataclasses.dataclass
class Request:
    given: dict[str, Any]  # by config file and flags; on resuming, the run's own settings too
    place: PlaceSettings
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)  # from Python, not SPECs
    network: NetworkFile | None = None
    inherited: dict[str, Any] = dataclasses.field(default_factory=dict)
    resumed: resume.Resumption | None = None

    @property
    def task(self) -> TaskSettings:
        return TaskSettings.take_from(self.given)

    @property
    def processes(self) -> ProcessSettings:
        return ProcessSettings.take_from(self.given)


def make_request(flags: Mapping[str, Any], objects: Mapping[str, Any] | None = None) -> Request:
    given, saved = dict(flags), {}
    if config := given.get("config"):
        saved = read_settings(read_config(Path(config)), config)
        replaced = hiding(flags)
        if flags.get("nn_file"):  # in place of the config's way to get first weights
            replaced |= set(_TRANSFER)
        if flags.get("max_steps") and is_a_runs_config(saved):  # which lists epochs in any case
            replaced.add("epochs")
        given = {name: value for name, value in saved.items() if name not in replaced} | given
    place = PlaceSettings.take_from(given)
    given = {name: value for name, value in given.items() if name not in names_in(PlaceSettings)}
    request = Request(given, place, dict(objects or {}))
    anchor_paths(given)

    target = resume.resume_target(place)
    if target is not None and target.is_dir():
        if run_folder.holds_run(target) and not resume.saved_settings(target).get("env"):
            _take_atari_id(request)
        request.resumed = resume.plan(target, given, place.accept_changed_code)
        request.given = request.resumed.settings
        request.network = request.resumed.first_network
    else:
        if place.run_dir:
            run_folder.check_vacant(Path(place.run_dir))
        if target is not None:
            if given.get("nn_file"):
                raise BadInputError("--resume FILE and --nn-file both name a network; choose one")
            given["nn_file"] = str(target.absolute())
        if given.get("nn_file"):
            start_from_network(request, Path(given["nn_file"]))
        else:
            # A run's own config.toml has an Atari id only if Gymnasium played it.
            if not (is_a_runs_config(saved) and flags.keys().isdisjoint(("env", "rom"))):
                request.inherited = _take_atari_id(request)
            if given.get("transfer_from"):
                request.inherited |= inheritance.settings_for_transfer(given)
    check_request(request)
    return request


def start_from_network(request: Request, path: Path) -> None:
    given = request.given
    request.network = read_network(path)
    task = request.network.task
    implied = _take_atari_id(request) if task is None or task.kind == "atari" else {}
    if path.is_dir() and run_folder.holds_run(path) and not {"env", "rom"} & given.keys():
        # The user named this folder, so its SPECs may be loaded.
        own = pick(resume.saved_settings(path), ("env", "wrapper", "single_instance"))
        if given.get("waive_wrappers"):
            own.pop("wrapper", None)
        if own.get("env") and not own["env"].startswith(user_code.EXTERNAL):
            given |= resume.with_kept_code(path, own) | given
    module = request.network.architecture.module
    if module and path.is_dir() and run_folder.holds_run(path):
        own = pick(resume.saved_settings(path), [module.setting])
        if not own[module.setting].startswith(user_code.EXTERNAL):
            given |= resume.with_kept_code(path, own) | given
    given |= inheritance.environment_of(request.network, given)
    request.network = completed(request.network, given)
    request.inherited = inheritance.inherited_settings(request.network, given) | implied
    if "nn_file" in given:
        given["nn_file"] = str(resolve_network_path(path))


def anchor_paths(given: dict[str, Any]) -> None:
    """Make paths absolute, so that `config.toml` means the same from any folder."""

    def anchored(spec: str) -> str:
        place, name = user_code.split_spec(spec)
        if not user_code.is_file(place):
            return spec
        return f"{Path(place).absolute()}:{name}".removesuffix(":")

    for name in filter(given.get, ("nn_file", "transfer_from")):
        given[name] = str(or_shipped(given[name]).absolute())
    for name in filter(given.get, agent_files.AGENT_FILES):
        given[name] = str(agent_files.locate(given[name]).absolute())
    for name in ("env", *AGENT_CODE):
        if name in given:
            given[name] = anchored(given[name])
    if "wrapper" in given:
        given["wrapper"] = [anchored(spec) for spec in given["wrapper"]]


def check_request(request: Request) -> None:
    given, task = request.given, request.task
    if task.env and "rom" in given and not request.resumed:
        raise BadInputError("--rom and --env both name the environment; choose one")
    if not task.env and (task.env_arg or task.wrapper) and not request.place.address:
        raise BadInputError("--env-arg and --wrapper need --env")
    is_one_copy = task.single_instance or user_code.names_code(task.agent)
    if request.processes.process_per_copy and not is_one_copy:
        # The processes start before the environment can be asked, so the copies are counted by
        # the likeliest preset.
        preset = given.get("preset", "auto")
        if preset == "auto":
            usual = "vectors" if task.env else "fast"
            preset = task.agent if entry_of(task.agent).family != DEFAULT else usual
        counts = {"num_envs": 1, "test_envs": 1} | preset_values(preset) | request.inherited | given
        given |= pick(counts, ("num_envs", "test_envs"))
        given["env_processes"] = counts["num_envs"] + counts["test_envs"]
    in_process = request.processes.transport == "in-process" or "env" in request.objects
    if request.processes.env_processes > 1 and in_process:
        raise BadInputError(
            "several environment processes need --transport zeromq, and a SPEC in place of "
            "a Python object"
        )
    if request.place.glue_port is not None and "classic" not in (task.env, task.agent):
        logger.warning("--glue-port has no effect: only classic peers use it")


def _take_atari_id(request: Request) -> dict[str, Any]:
    """Turn an `--env` that names a game into `--rom`. Returns the settings that the id implies."""
    given = request.given
    if not given.get("env"):
        named = atari_ids.read_atari_id(given["rom"]) if "-v" in given.get("rom", "") else None
        return named.implied if named else {}
    named = None if "rom" in given else atari_ids.atari_id_of_environment(given["env"])
    if named is None:
        return {}
    settings = atari_ids.settings_of_arguments(given.get("env_arg", ()))
    if settings is None or given.get("wrapper"):
        logger.warning(
            f"{given['env']} is played as Gymnasium makes it, without glueq's Atari preprocessing, "
            f"which cannot take that {'--env-arg' if settings is None else '--wrapper'}"
        )
        return {}
    for name, value in read_settings(settings, "--env-arg").items():
        if given.setdefault(name, value) != value:
            raise BadInputError(f"{flag(name)} is {given[name]}, but --env-arg makes it {value}")
    logger.warning(
        f"{given.pop('env')} is played as --rom {named.game}, with glueq's Atari preprocessing"
    )
    given.pop("env_arg", None)
    given["rom"] = named.game
    return named.implied
