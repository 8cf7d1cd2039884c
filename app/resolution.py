"""From what the user gave, and what the peers say they are, to every setting's value."""

import math
import secrets
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from glueq import combinations
from glueq.agent import registry
from glueq.agent.registry import AGENTS, AUTO, DEFAULT
from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.common.user_code import EXTERNAL, names_code
from glueq.environment.settings import AtariSettings
from glueq.experiment.settings import MAX_EPOCHS, LimitSettings
from glueq.glue.messages import AgentDescription, Task
from glueq.options import GROUPS, OPTIONS, names_in, read_settings
from glueq.protocols import PROTOCOLS
from glueq.roles import FROZEN
from glueq.settings import PlaceSettings

_ATARI_ONLY = ("protocol", *(name for name in names_in(AtariSettings) if name != "frame_skip"))


def preset_values(name: str) -> dict[str, Any]:
    text = resources.files("glueq").joinpath("presets", f"{name}.toml").read_text("utf-8")
    values = read_settings(tomllib.loads(text), f"the preset {name}")
    return PROTOCOLS.get(values.pop("protocol", ""), {}) | values


def resolve(
    given: Mapping[str, Any], inherited: Mapping[str, Any], task: Task, agent: AgentDescription
) -> dict[str, Any]:
    """Later overrides earlier: preset, a network file's `inherited`, protocol, then `given`."""
    preset = {**inherited, **given}.get("preset", AUTO)
    named = given.get("agent", AUTO)
    name = _agent_name(
        inherited.get("agent", AUTO) if named == AUTO else named, preset, task, agent
    )
    preset = registry.suitable_preset(name, task) if preset == AUTO else preset
    settings = {
        name: each.default for name, each in OPTIONS.items() if each.group is not PlaceSettings
    }
    settings |= {
        **preset_values(preset),
        **inherited,
        **PROTOCOLS.get(given.get("protocol", ""), {}),
    }
    settings |= {name: value for name, value in given.items() if name in settings}
    settings |= {"preset": preset, "agent": name}

    if not settings["deterministic"] and "seed" not in given:
        settings["seed"] = secrets.randbelow(2**31)
    _fit_to_task(settings, given, task)
    if task.kind != "atari":  # the presets' and protocols' frame skip is Atari's
        settings["frame_skip"] = {**inherited, **given}.get("frame_skip", 1)
    if task.single_instance or agent.single_copy:
        _use_one_copy(settings, given, task.name if task.single_instance else agent.name)
    combinations.apply_implications(settings, given)
    if "epochs" not in given:
        is_open_ended = settings["epochs"] == MAX_EPOCHS  # a network file's, for its run's limits
        usual = preset_epochs(preset) if is_open_ended else settings["epochs"]
        settings["epochs"] = epochs_for_limits(settings, usual)
    if name == FROZEN:
        check_combinations(settings)
        return settings
    registry.refuse_ignored(name, given, task)
    check_combinations(settings)
    ignored = registry.ignored_settings(name)
    # What the agent does not read stays out of config.toml, which would else be refused.
    return {each: value for each, value in settings.items() if each not in ignored}


def preset_epochs(name: str) -> int:
    return int(preset_values(name).get("epochs", OPTIONS["epochs"].default))


def epochs_for_limits(settings: Mapping[str, Any], epochs: int) -> int:
    """`epochs`, or more where those could end the run before any of its limits."""
    limits = LimitSettings.take_from(settings)
    if not (limits.max_steps or limits.max_episodes or limits.max_minutes):
        return epochs
    limit, per_epoch = limits.max_steps, settings["steps_per_epoch"]
    if settings["episodes_per_epoch"]:
        limit, per_epoch = limits.max_episodes, settings["episodes_per_epoch"]
    return min(max(epochs, math.ceil(limit / per_epoch)), MAX_EPOCHS) if limit else MAX_EPOCHS


def check_combinations(settings: Mapping[str, Any]) -> None:
    for group in GROUPS:
        group.take_from(settings)
    combinations.check(settings)


def _agent_name(named: str, preset: str, task: Task, peer: AgentDescription) -> str:
    """A peer that was started as a certain agent is that agent, whatever the settings say."""
    if named != AUTO and named not in AGENTS:
        name = named
    elif peer.name in AGENTS or peer.name == AUTO:
        if AUTO not in (named, peer.name) and named != peer.name:
            raise BadInputError(f"--agent is {named}, but the agent that connected is {peer.name}")
        name = named if peer.name == AUTO else peer.name
    else:
        name = EXTERNAL + peer.name.removeprefix(EXTERNAL) if peer.single_copy else DEFAULT

    owner = None if preset == AUTO else preset_values(preset).get("agent", DEFAULT)
    if name == AUTO:
        name = owner or registry.suitable_agent(task)
    if name in AGENTS:
        registry.check_suits(name, task)
    takes_any = name == FROZEN or not registry.entry_of(name).settings
    if (
        owner
        and not takes_any
        and registry.entry_of(owner).family != registry.entry_of(name).family
    ):
        raise BadInputError(f"--preset {preset} is for --agent {owner}, not for {name}")
    return name


def _fit_to_task(settings: dict[str, Any], given: Mapping[str, Any], task: Task) -> None:
    if task.kind == "atari":
        if task.name and "rom" not in given and not settings["env"]:
            settings["rom"] = task.name
        return
    for name in _ATARI_ONLY:
        if name in given:
            raise BadInputError(f"{flag(name)} is for Atari, but the environment is {task.name}")
        del settings[name]
    if not settings["env"]:
        # A peer's SPEC must not reach config.toml, from where it would be imported.
        name = task.name.removeprefix(EXTERNAL)
        settings["env"] = EXTERNAL + name if names_code(task.name) or task.wrappers else name
        settings["env_arg"] = list(task.arguments)


def _use_one_copy(settings: dict[str, Any], given: Mapping[str, Any], reason: str) -> None:
    for name in ("num_envs", "test_envs", "env_processes"):
        if given.get(name, 1) > 1:
            raise BadInputError(f"{flag(name)} {given[name]} cannot be: {reason} is one copy only")
        settings[name] = 1
