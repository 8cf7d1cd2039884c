"""From rounds of play to a file of demonstrations or a Minari data set."""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from glueq.common.errors import BadInputError, StoppedError
from glueq.demonstrating.keyboard import at_the_keyboard, numbered
from glueq.demonstrating.settings import RecordSettings
from glueq.glue.machine import VectorStep
from glueq.glue.messages import ACTION_MASK, Call
from glueq.playing import playing
from glueq.storage.demonstrations import DemonstrationWriter, Header, RecordedStep
from glueq.storage.minari import MinariWriter, dataset_folder, is_dataset_id


def record(
    network: Path | None,
    flags: Mapping[str, Any],
    own: RecordSettings,
    notice: Callable[[str], None],
) -> str:
    """Without a network, from the keyboard. Returns what was written, in words."""
    _check_before_play(network, flags, own)
    path = _destination(own)
    with contextlib.ExitStack() as resources:
        if network is None:
            play, keyboard = resources.enter_context(at_the_keyboard(flags, own, notice))
        else:
            play, keyboard = resources.enter_context(playing(network, flags, notice)), None
        task, settings = play.started.task, play.started.settings
        header, steps, games = Header(task=task, frame_skip=settings["frame_skip"]), 0, 0
        writer: DemonstrationWriter | MinariWriter
        if own.minari:
            player = "a network of glueq's" if network else "the keyboard"
            writer = resources.enter_context(MinariWriter(path, own.minari, header, player))
        else:
            numbered(task.actions)  # refuses continuous ones
            writer = resources.enter_context(DemonstrationWriter(path, header))
        if keyboard:
            keyboard.while_waiting = writer.flush
        with contextlib.suppress(StoppedError):
            for played in play.rounds(own.episodes or (math.inf if keyboard or own.steps else 1)):
                writer.add(_sight(played))
                steps += played.steps
                for game in played.finished:
                    games += 1
                    play.remark(f"game {games}: score {game.score:g} in {game.steps:,} steps")
                if writer.is_full:
                    notice(f"{path} has reached the limit on its size")
                if steps == own.steps or writer.is_full or (keyboard and keyboard.has_left):
                    break
    summary = f"{steps:,} step{'s' * (steps != 1)}, {games:,} whole game{'s' * (games != 1)}"
    if name := play.stop.signal_name:
        raise StoppedError(name, f"stopped by {name}; {path} holds what was played: {summary}")
    return summary


def _check_before_play(network: Path | None, flags: Mapping[str, Any], own: RecordSettings) -> None:
    if network is None and not flags.keys() & {"rom", "env"}:
        raise BadInputError("name a NETWORK to record, or a --rom or --env to play yourself")
    if network is not None and (own.controls or own.fps):
        given = "--controls" if own.controls else "--fps"
        raise BadInputError(f"{given} and a NETWORK cannot combine: it is for the keyboard")


def _destination(own: RecordSettings) -> Path:
    if own.minari and not is_dataset_id(own.minari):
        raise BadInputError(
            f"--minari takes an id such as pong-v0 or pong/expert-v0, not {own.minari!r:.60}"
        )
    path = dataset_folder(own.minari) if own.minari else Path(own.out)
    if not own.minari and (path.is_dir() or not path.parent.is_dir()):
        raise BadInputError(f"--out {path} must be a file in a folder that exists")
    if path.exists() and not own.append:
        other = "--minari" if own.minari else "--out"
        raise BadInputError(f"{path} exists; pass --append to add to it, or another {other}")
    return path


def _sight(played: VectorStep) -> RecordedStep:
    outcomes, call = played.outcomes, played.asked.calls[0]
    if played.finished:
        call = Call.END if outcomes.terminal[0] == 1 else Call.TRUNCATED
    actions = {} if played.finished else played.choices.actions
    mask = outcomes.info.get(ACTION_MASK)
    return RecordedStep(
        call,
        {leaf: column[0].copy() for leaf, column in outcomes.observations.items()},
        outcomes.rewards[0] if played.steps else 0.0,
        outcomes.life_lost[0],
        {leaf: column[0].copy() for leaf, column in actions.items()},
        None if mask is None else mask[0].astype(bool),
    )
