"""Filling in what deep_q_rl's networks do not record: the game, its actions and the script.

The emulator is imported only where it is needed, since most commands never come here.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.glue.messages import Applied, Task
from glueq.glue.spaces import Discrete
from glueq.options import pick, read_settings
from glueq.storage.network_file import NetworkFile, implied_observations

_GUESSED = ("preset", "resize_method", "frame_pooling")


def completed(network: NetworkFile, given: Mapping[str, Any]) -> tuple[NetworkFile, list[str]]:
    """The network as if it had recorded the user's game, and notices of each guess."""
    if network.task is not None:
        return network, []
    notices = []
    kinds = {branch.kind for branch in network.architecture.branches}
    if "vector" in kinds and "rom" in given:
        reads = {"atari_observation": "both" if "picture" in kinds else "ram"}
        network = msgspec.structs.replace(network, settings=network.settings | reads)
    taken_from_flags = {*given, *(_GUESSED[1:] if given.get("protocol") else ())}
    guesses = pick(network.settings, (name for name in _GUESSED if name not in taken_from_flags))
    if guesses:
        flags = " ".join(f"{flag(name)} {value}" for name, value in guesses.items())
        rest = ", with the learning settings that it records" if "preset" in guesses else ""
        notices.append(f"deep_q_rl's file does not say how it played; assuming {flags}{rest}")
    if "rom" not in given or "action_set" in given:
        return network, notices

    from glueq.environment.roms import action_set_of_size, find_rom

    rom, outputs = find_rom(given["rom"]), network.architecture.actions
    actions = action_set_of_size(rom, outputs)
    if actions is None:
        raise BadInputError(
            f"the network has {outputs} actions, which fits no action set that {rom.game} has "
            "had; check --rom, or list its actions with --action-set"
        )
    if actions.setting != "minimal":
        notices.append(
            f"the network's {outputs} outputs fit {actions.description}, so they are read as "
            f"--action-set {actions.setting}"
        )
    view: dict[str, Any] = {"frame_skip": 4, "frame_pooling": "max", "resize_method": "scale"}
    view |= read_settings(pick({**network.settings, **given}, view), "the network file")
    observations = implied_observations(network.architecture)
    task = Task(
        "atari",
        rom.game,
        observations,
        Discrete(outputs),
        Applied(**view),
        actions.codes,
    )
    settings = network.settings | view | {"action_set": actions.setting}
    return msgspec.structs.replace(network, task=task, settings=settings), notices


def game_of_folder(name: str) -> str | None:
    """The game in a folder's name, such as `my_space_invaders_05-28-17-09_0p00025_0p99`."""
    from glueq.environment.roms import find_rom

    prefix = re.split(r"_\d\d-\d\d-\d\d-\d\d", name)[0]
    words = re.findall(r"[a-z0-9]+", prefix.lower())
    # Longest first: `donkey_kong` must not lose to a game that one of its words names.
    for length in range(min(len(words), 4), 0, -1):
        for start in range(len(words) - length + 1):
            with contextlib.suppress(BadInputError):
                return find_rom("_".join(words[start : start + length])).game
    return None
