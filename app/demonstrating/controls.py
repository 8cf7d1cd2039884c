"""Which action the keys that are held stand for."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from glueq.common.errors import BadInputError, did_you_mean

Controls: TypeAlias = dict[frozenset[str], int]
"""If the empty set is among them, play goes on in real time. Otherwise it waits for each key."""

_JOYSTICK_KEYS = {"up": "up", "down": "down", "left": "left", "right": "right", "fire": "space"}
_NAMED_KEYS = ("up", "down", "left", "right", "space", "return", "tab", "backspace")
_MAX_DIGITS = 10


def default_controls(action_names: Sequence[str]) -> Controls:
    """Arrows and space for a joystick or a grid's moves, and otherwise the digits."""
    if all(re.fullmatch(rf"noop|({'|'.join(_JOYSTICK_KEYS)})+", name) for name in action_names):
        return {
            frozenset(key for word, key in _JOYSTICK_KEYS.items() if word in name): action
            for action, name in enumerate(action_names)
        }
    if len(action_names) > _MAX_DIGITS:
        raise BadInputError(
            f"{len(action_names):,} actions are too many for the digits; pass --controls"
        )
    return {frozenset([str(action)]): action for action in range(len(action_names))}


def read_controls(text: str, actions: int) -> Controls:
    controls: Controls = {}
    for entry in re.findall(r"[^\s,;]+", re.sub(r"\s*([=:+])\s*", r"\1", text.lower())):
        match = re.fullmatch(r"(.+)[=:]([0-9]{1,5})", entry)
        if not match or int(match[2]) >= actions:
            raise BadInputError(
                f"--controls takes KEY=ACTION, with actions from 0 to {actions - 1}, not {entry!r}"
            )
        keys = frozenset(match[1].split("+")) - {"none"}
        for key in keys:
            if len(key) != 1 and key not in _NAMED_KEYS:
                raise BadInputError(
                    f"--controls takes a character, none or one of {', '.join(_NAMED_KEYS)} as a "
                    f"key, not {key!r}{did_you_mean(key, _NAMED_KEYS)}"
                )
        if controls.setdefault(keys, int(match[2])) != int(match[2]):
            raise BadInputError(f"--controls gives {match[1]} two actions")
    if not any(controls):
        raise BadInputError(f"--controls {text!r} names no key")
    return controls


def action_for(controls: Controls, held: frozenset[str], legal: np.ndarray | None) -> int | None:
    """The legal action that accounts for the most of those keys."""
    fitting = [
        keys
        for keys, action in controls.items()
        if keys <= held and (legal is None or legal[action])
    ]
    return controls[max(fitting, key=len)] if fitting else None


def explain(controls: Controls, action_names: Sequence[str]) -> str:
    single = {"".join(keys) or "no key": a for keys, a in controls.items() if len(keys) < 2}
    return ", ".join(f"{key}: {action_names[action]}" for key, action in single.items())
