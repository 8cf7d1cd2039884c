"""The one resolver: from what the user gave, and what the roles say they are, to a `RunConfig`."""

import math
import secrets
from collections.abc import Mapping
from typing import Any

from glueq.agent import registry
from glueq.agent.config import GROUPS as AGENT_GROUPS
from glueq.agent.config import PARTS, UPDATE_RULES
from glueq.agent.registry import AGENTS, AUTO, DEFAULT
from glueq.agent.schedules import read_schedule
from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.common.user_code import EXTERNAL, names_code
from glueq.config.options import GROUPS, OPTIONS, is_a_runs_config, names_in, read_settings
from glueq.config.presets import read_preset
from glueq.config.protocols import ATARI_100K, PROTOCOLS, atari_100k_history, protocol_values
from glueq.config.schema import FROZEN, PlaceSettings, RunConfig
from glueq.environment.settings import AtariSettings
from glueq.experiment.settings import MAX_EPOCHS, LimitSettings
from glueq.glue.messages import AgentDescription, Task

_ATARI_ONLY = ("protocol", *(name for name in names_in(AtariSettings) if name != "frame_skip"))

_RAM_OBSERVATIONS = {
    **dict.fromkeys(("just_ram", "big_ram", "ram_dropout"), "ram"),
    **dict.fromkeys(("mixed_ram", "big_mixed_ram"), "both"),
}

# Where the first is on, the others are turned off, unless the user gave them: then it is refused.
_EXCLUDES = {
    "target_tau": ("freeze_interval", "freeze_episodes"),
    "freeze_episodes": ("freeze_interval",),
    "network_module": (
        "layer",
        "dueling",
        "action_input",
        "atoms",
        "quantiles",
        "noisy",
        "transfer_from",
        "encoder",
    ),
    "encoder": ("transfer_from",),
    "action_input": ("dueling",),
    "atoms": ("quantiles",),
    "quantiles": ("atoms",),
    "loss": ("tightening", "munchausen", "hl_gauss"),
    "tightening": (
        *("atoms", "quantiles", "munchausen", "demonstrations"),
        *("n_step_schedule", "discount_schedule"),
    ),
    "transfer_from": ("nn_file",),
}
# Likewise, but the user may give them: a loss of one's own must be written for them.
_OFF_UNLESS_GIVEN = {
    "loss": ("atoms", "quantiles", "double_q"),
    "augmentation": ("random_shift", "random_intensity"),
}
# The second, where it is on, is used in place of the first.
_HIDDEN_BY = {
    "steps_per_epoch": "episodes_per_epoch",
    "test_length": "test_episodes",
    "learning_rate": "learning_rate_schedule",
    "n_step": "n_step_schedule",
    "discount": "discount_schedule",
    "importance_exponent": "importance_schedule",
    **dict.fromkeys(("epsilon_start", "epsilon_min", "epsilon_decay"), "epsilon_schedule"),
}
_NEEDS = {
    **{arguments: part for part, arguments in PARTS.items() if part != "update_rule"},
    "hl_gauss": "atoms",
    "reset_count": "reset_interval",
    "reset_keep": "reset_interval",
    "latest_share": "act_with_average",
    "guide_actions": "guide",
    "guide_updates": "guide",
    "demonstration_share": "demonstrations",
    "transfer_layers": "transfer_from",
    "freeze_transferred": "transfer_from",
    "rotate_kernels": "transfer_from",
    "transfer_from": "transfer_layers",
    **{name: "tightening" for name in OPTIONS if name.startswith("tightening_")},
}
# A network file or a preset may have these without what they need.
_OFF_WHEN_UNNEEDED = (
    *("guide_updates", "demonstration_share", "reset_count", "reset_keep"),
    *("hl_gauss", "latest_share"),
)
_SUPPORT = "atoms", "value_min", "value_max", "atom_spacing", "hl_gauss"
_MOST_DISCOUNT_OF_A_SUPPORT = 0.999  # beyond it, the atoms would be too far apart


def preset_values(name: str) -> dict[str, Any]:
    """The preset's settings, with those of its protocol."""
    values = read_settings(read_preset(name), f"the preset {name}")
    return PROTOCOLS.get(values.pop("protocol", ""), {}) | values


def resolve(
    given: Mapping[str, Any],
    inherited: Mapping[str, Any],
    task: Task,
    agent: AgentDescription,
    defaults: Mapping[str, Any] | None = None,
) -> RunConfig:
    """Settle and check every setting, for the command line, `glueq.train` and `glueq.Learner`.

    Later overrides earlier: the preset (or `defaults` in its place), what is `inherited` from a
    network file, the protocol, and what the user has `given`. Neither mapping is changed.
    """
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
        **(_preset_layer(preset, given) if defaults is None else defaults),
        **inherited,
        **protocol_values(given),
    }
    settings |= {name: value for name, value in given.items() if name in settings}
    settings |= {"preset": preset, "agent": name}

    if not settings["deterministic"] and "seed" not in given:
        settings["seed"] = secrets.randbelow(2**31)
    _fit_to_task(settings, given, task)
    if task.kind != "atari":  # the presets' and protocols' frame skip is Atari's
        settings["frame_skip"] = {**inherited, **given}.get("frame_skip", 1)
    if task.single_instance or agent.single_copy:
        _use_one_environment(settings, given, task.name if task.single_instance else agent.name)
    if "atoms" not in inherited:
        _fit_support(settings, given)
    _apply_implications(settings, given)
    if "epochs" not in given:
        is_open_ended = settings["epochs"] == MAX_EPOCHS  # a network file's, for its run's limits
        usual = preset_epochs(preset) if is_open_ended else settings["epochs"]
        settings["epochs"] = epochs_for_limits(settings, usual)
    if name != FROZEN:
        registry.refuse_ignored(name, given, task)
    for group in GROUPS:
        group.take_from(settings)
    _check_conflicts(settings)
    if name != FROZEN:
        _settle_schedule(settings, given)
    if given.get("protocol") == ATARI_100K and "max_history" not in given:
        settings["max_history"] = atari_100k_history(settings)
    # What the agent does not read stays out of config.toml, which would else be refused.
    ignored = () if name == FROZEN else registry.ignored_settings(name)
    return RunConfig.from_settings({k: v for k, v in settings.items() if k not in ignored})


def sources_of(
    config: RunConfig, given: Mapping[str, Any], inherited: Mapping[str, Any]
) -> dict[str, str]:
    """For each setting, the layer of `resolve` that its value came from, in words."""
    layers: dict[str, Mapping[str, Any]] = {
        "given": given,
        f"protocol {config.run.protocol}": protocol_values(given),
        "the network file or the Atari id": inherited,
        f"preset {config.run.preset}": _preset_layer(config.run.preset, given),
        "default": {name: option.default for name, option in OPTIONS.items()},
    }
    sources = {}
    for name, value in config.to_settings().items():
        source = next(source for source, layer in layers.items() if name in layer)
        is_kept = layers[source][name] == value
        sources[name] = source if is_kept else "follows from the environment or other settings"
    return sources


def preset_epochs(name: str) -> int:
    """How many epochs the preset trains for."""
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


def _preset_layer(preset: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config lacks only the settings added since, which must stay at their defaults."""
    listed = names_in(*AGENT_GROUPS) if is_a_runs_config(given) else ()
    return {name: value for name, value in preset_values(preset).items() if name not in listed}


def _settle_schedule(settings: dict[str, Any], given: Mapping[str, Any]) -> None:
    groups, num_envs = settings["copy_groups"], settings["num_envs"]
    if groups > num_envs and "copy_groups" in given:
        raise BadInputError(
            f"--copy-groups {groups} needs as many environments, but --num-envs is {num_envs}"
        )
    settings["copy_groups"] = min(groups, num_envs)  # a preset's groups give way to fewer
    for name in ("test_episodes", "keep_video"):
        if settings[name] and not settings["test_length"]:
            raise BadInputError(f"{flag(name)} needs evaluation, but --test-length is 0")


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


def _use_one_environment(settings: dict[str, Any], given: Mapping[str, Any], reason: str) -> None:
    for name in ("num_envs", "test_envs", "env_processes"):
        if given.get(name, 1) > 1:
            raise BadInputError(
                f"{flag(name)} {given[name]} cannot be: {reason} is for one environment only"
            )
        settings[name] = 1


def _fit_support(settings: dict[str, Any], given: Mapping[str, Any]) -> None:
    """A preset's HL-Gauss must hold every return that there can be, or else it is left out.

    So it is for a `--clip-delta`, which asks for the Huber or the squared loss.
    """
    if not settings["hl_gauss"]:
        return
    own = {name: OPTIONS[name].default for name in _SUPPORT if name not in given}
    if "atoms" in given:  # which, alone, means C51
        settings |= own
    elif len(own) == len(_SUPPORT):
        schedule = settings["discount_schedule"] if "discount" not in given else ""
        schedule = given.get("discount_schedule", schedule) or repr(settings["discount"])
        discount = max(read_schedule(schedule, "--discount-schedule", 1).values)
        is_unbounded = settings["rewards"] == "raw" or discount > _MOST_DISCOUNT_OF_A_SUPPORT
        if is_unbounded or "clip_delta" in given:
            settings |= own
        elif (most := round(1 / (1 - discount))) > settings["value_max"]:
            settings |= {"value_min": -float(most), "value_max": float(most)}


def hiding(given: Mapping[str, Any]) -> set[str]:
    """The settings that would hide those given, if a preset or a config had them on."""
    return {other for name, other in _HIDDEN_BY.items() if name in given}


def _apply_implications(settings: dict[str, Any], given: Mapping[str, Any]) -> None:
    implied: dict[str, Any] = {}
    rules = (*_EXCLUDES.items(), *_OFF_UNLESS_GIVEN.items())
    for name, others in sorted(rules, key=lambda rule: rule[0] not in given):
        if _is_on(settings, name) and (name in given or name not in implied):
            implied |= {other: _off(other) for other in others}
    implied |= {name: _off(name) for name in hiding(given)}
    observation = _RAM_OBSERVATIONS.get(settings["network_type"])
    if observation and "atari_observation" in settings:
        implied["atari_observation"] = observation
    if observation == "ram":
        implied["phi_length"] = 1
    for name in _OFF_WHEN_UNNEEDED:
        if not _is_on({**settings, **implied, **given}, _NEEDS[name]):
            implied[name] = _off(name)
    if given.get("update_rule", "adam") != "adam":  # a preset's decay suits Adam's learning rates
        implied["weight_decay"] = 0.0
    if not registry.entry_of(settings["agent"]).has_traces:
        implied["trace_decay"] = 0.0
    if settings["replay"] != "prioritised":
        implied["importance_schedule"] = ""
    settings |= {name: value for name, value in implied.items() if name not in given}


def _check_conflicts(settings: Mapping[str, Any]) -> None:
    for name, others in _EXCLUDES.items():
        for other in others:
            if _is_on(settings, name) and _is_on(settings, other):
                raise _clash(_shown(settings, name), _shown(settings, other))
    for name, needed in _NEEDS.items():
        if _is_on(settings, name) and not _is_on(settings, needed):
            raise BadInputError(f"{flag(name)} needs {flag(needed)}")

    if settings["optimizer_arg"] and settings["update_rule"] in UPDATE_RULES:
        raise BadInputError(
            "--optimizer-arg needs a SPEC as --update-rule, such as torch.optim:AdamW"
        )

    if settings["learners"] > 1:
        learners = _shown(settings, "learners")
        if settings["agent"] not in (
            able := [n for n, each in AGENTS.items() if each.shares_batches]
        ):
            raise _clash(
                learners, _shown(settings, "agent"), f": only {' and '.join(able)} share batches"
            )
        if settings["learners"] > settings["batch_size"]:
            raise _clash(learners, _shown(settings, "batch_size"), ": each needs a sample")

    network = _shown(settings, "network_type")
    wanted = _RAM_OBSERVATIONS.get(settings["network_type"])
    if wanted and settings.get("atari_observation", wanted) != wanted:
        raise _clash(network, _shown(settings, "atari_observation"))
    if settings["network_type"] == "ram_dropout":
        for name in ("action_input", "tightening"):
            if _is_on(settings, name):
                raise _clash(network, _shown(settings, name))
    has_target = any(_is_on(settings, name) for name in _EXCLUDES["target_tau"] + ("target_tau",))
    if settings["double_q"] and not has_target:
        raise _clash(
            "--double-q", _shown(settings, "freeze_interval"), ": it needs a target network"
        )
    if settings["trace_decay"] and not registry.entry_of(settings["agent"]).has_traces:
        able = [name for name, each in AGENTS.items() if each.has_traces]
        reason = f": traces are --agent {' and '.join(able)}'s"
        raise _clash("--trace-decay", _shown(settings, "agent"), reason)
    if settings["importance_schedule"] and settings["replay"] != "prioritised":
        raise _clash("--importance-schedule", _shown(settings, "replay"))


def _off(name: str) -> Any:
    return -1 if name == "freeze_interval" else OPTIONS[name].default


def _is_on(settings: Mapping[str, Any], name: str) -> bool:
    return settings[name] > 0 if name == "freeze_interval" else settings[name] != _off(name)


def _shown(settings: Mapping[str, Any], name: str) -> str:
    value = settings[name]
    return flag(name) if isinstance(value, bool | list) else f"{flag(name)} {value}"


def _clash(first: str, second: str, reason: str = "") -> BadInputError:
    return BadInputError(f"{first} and {second} cannot combine{reason}")
