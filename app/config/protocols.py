"""The published ways of playing and evaluating Atari. Scores compare only within one."""

from collections.abc import Mapping
from typing import Any

_NATURE = {
    "repeat_action_probability": 0.0,
    "max_start_nullops": 30,
    "action_set": "minimal",
    "death_ends_episode": True,
    "frame_skip": 4,
    "frame_pooling": "max",
    "resize_method": "scale",
    "test_frame_cap": 18_000,
    "test_epsilon": 0.05,
}
_STICKY = _NATURE | {
    "repeat_action_probability": 0.25,
    "max_start_nullops": 0,
    "death_ends_episode": False,
}

PROTOCOLS: dict[str, dict[str, Any]] = {
    "nature": _NATURE,
    "machado": _STICKY | {"action_set": "full", "frame_skip": 5, "test_epsilon": 0.01},
    "dopamine": _STICKY | {"test_frame_cap": 108_000, "test_epsilon": 0.001},
    "fast": _NATURE | {"test_frame_cap": 108_000, "test_epsilon": 0.001},
}


def plays_the_published_game(settings: Mapping[str, Any]) -> bool:
    """Whether human-normalised scores apply: the default game mode, with a published frame cap."""
    caps = {protocol["test_frame_cap"] for protocol in PROTOCOLS.values()}
    return settings.get("test_frame_cap") in caps and not _is_a_variation(settings)


def protocol_name(settings: Mapping[str, Any]) -> str:
    """The protocol whose values the settings all have, or else `custom`."""
    if _is_a_variation(settings):
        return "custom"
    for name, values in PROTOCOLS.items():
        if all(settings.get(key) == value for key, value in values.items()):
            return name
    return "custom"


def _is_a_variation(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("game_mode") or settings.get("difficulty"))
