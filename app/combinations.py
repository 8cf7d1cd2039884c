"""Settings that bring others with them, and settings that cannot combine."""

from collections.abc import Mapping
from typing import Any

from glueq.agent.config import PARTS, UPDATE_RULES
from glueq.agent.registry import AGENTS
from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.options import OPTIONS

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
        "noisy",
        "transfer_from",
        "encoder",
    ),
    "encoder": ("transfer_from",),
    "action_input": ("dueling",),
    "loss": ("tightening",),
    "tightening": ("atoms", "demonstrations"),
    "transfer_from": ("nn_file",),
}
# Likewise, but the user may give them: a loss of one's own must be written for them.
_OFF_UNLESS_GIVEN = {"loss": ("atoms", "double_q")}
# The second, where it is on, is used in place of the first.
_HIDDEN_BY = {
    "steps_per_epoch": "episodes_per_epoch",
    "test_length": "test_episodes",
    "learning_rate": "learning_rate_schedule",
    "importance_exponent": "importance_schedule",
    **dict.fromkeys(("epsilon_start", "epsilon_min", "epsilon_decay"), "epsilon_schedule"),
}
_NEEDS = {
    **{arguments: part for part, arguments in PARTS.items() if part != "update_rule"},
    "guide_actions": "guide",
    "guide_updates": "guide",
    "demonstration_share": "demonstrations",
    "transfer_layers": "transfer_from",
    "freeze_transferred": "transfer_from",
    "rotate_kernels": "transfer_from",
    "transfer_from": "transfer_layers",
    **{name: "tightening" for name in OPTIONS if name.startswith("tightening_")},
}


def hiding(given: Mapping[str, Any]) -> set[str]:
    """The settings that would hide those given, if a preset or a config had them on."""
    return {other for name, other in _HIDDEN_BY.items() if name in given}


def apply_implications(settings: dict[str, Any], given: Mapping[str, Any]) -> None:
    implied: dict[str, Any] = {}
    for name, others in (*_EXCLUDES.items(), *_OFF_UNLESS_GIVEN.items()):
        if _is_on(settings, name):
            implied |= {other: _off(other) for other in others}
    implied |= {name: _off(name) for name in hiding(given)}
    observation = _RAM_OBSERVATIONS.get(settings["network_type"])
    if observation and "atari_observation" in settings:
        implied["atari_observation"] = observation
    if observation == "ram":
        implied["phi_length"] = 1
    for name in ("guide_updates", "demonstration_share"):  # a network file has them, but no file
        if not _is_on(settings, _NEEDS[name]):
            implied[name] = _off(name)
    if settings["agent"] != "sarsa":
        implied["trace_decay"] = 0.0
    if settings["replay"] != "prioritised":
        implied["importance_schedule"] = ""
    settings |= {name: value for name, value in implied.items() if name not in given}


def check(settings: Mapping[str, Any]) -> None:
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
    if settings["trace_decay"] and settings["agent"] != "sarsa":
        raise _clash("--trace-decay", _shown(settings, "agent"), ": traces are --agent sarsa's")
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
