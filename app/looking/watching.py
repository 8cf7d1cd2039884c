"""Showing a stored network at play, in a window or as a video."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from glueq.analysis.dashboard import Dashboard
from glueq.analysis.video import VideoWriter
from glueq.analysis.window import Window
from glueq.common.errors import BadInputError, StoppedError
from glueq.glue.spaces import Box, image_layout, leaves
from glueq.looking.moments import action_names, moments
from glueq.looking.settings import WatchSettings
from glueq.playing import Games, Play, playing

_ATARI_FRAMES_PER_SECOND = 60
_BOARD_STEPS_PER_SECOND, _OTHER_STEPS_PER_SECOND = 5, 30
_ENDING_SECONDS = 0.6


def film(
    network: Path, flags: Mapping[str, Any], own: WatchSettings, notice: Callable[[str], None]
) -> float:
    """Writes `own.out`, even if a signal stops the game. Returns its length in seconds."""
    episodes = own.episodes or (math.inf if own.seconds else 1)
    with _unseen(), playing(network, flags, notice, renders=True) as play:
        rate, count = own.fps or natural_rate(play), 0
        with VideoWriter(Path(own.out), rate) as video, contextlib.suppress(StoppedError):
            for picture in _pictures(play, own, episodes, rate, notice):
                video.add(picture)
                count += 1
        if name := play.stop.signal_name:
            kept = f"; {own.out} holds what was played" if count else ""
            raise StoppedError(name, f"stopped by {name}{kept}")
    return count / rate


def show(
    network: Path,
    flags: Mapping[str, Any],
    own: WatchSettings,
    window: Window,
    notice: Callable[[str], None],
) -> None:
    with playing(network, flags, notice, renders=True) as play:
        play.reports_progress = False
        rate, due_at = own.fps or natural_rate(play), time.monotonic()
        for picture in _pictures(play, own, own.episodes or math.inf, rate, notice):
            time.sleep(max(due_at - time.monotonic(), 0))
            due_at = max(due_at + 1 / rate, time.monotonic())  # no hurrying after a stall
            if not window.show(picture):
                return


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Gymnasium's tasks draw with SDL, which would complain of finding no screen."""
    was_set = "SDL_VIDEODRIVER" in os.environ
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["SDL_VIDEODRIVER"]


def _pictures(
    play: Play, own: WatchSettings, episodes: float, rate: float, notice: Callable[[str], None]
) -> Iterator[np.ndarray]:
    def every_picture() -> Iterator[np.ndarray]:
        dashboard = Dashboard(action_names(play), own.height, own.q_values)
        games, shown = 0, 0
        for moment in itertools.islice(moments(play, episodes, renders=True), own.skip_steps, None):
            if moment.ending and not shown:  # a last moment has no Q-values to begin with
                continue
            picture = dashboard.draw(moment)
            if picture is None:
                raise BadInputError(f"{name} draws no picture, and there are no Q-values to show")
            if moment.picture is None and not shown:
                notice(f"{name} draws no picture, so only the Q-values are shown")
            shown += 1
            yield picture
            if moment.ending:
                games += 1
                play.remark(f"game {games}: score {moment.score:g} in {moment.step:,} steps")
                yield from [picture] * int(_ENDING_SECONDS * rate)
        if not shown:
            raise BadInputError(f"the play was over before --skip-steps {own.skip_steps}")

    name = play.started.task.name
    return itertools.islice(every_picture(), math.ceil(own.seconds * rate) if own.seconds else None)


def natural_rate(play: Games) -> float:
    task = play.started.task
    if task.kind == "atari":
        return _ATARI_FRAMES_PER_SECOND / play.started.settings["frame_skip"]
    for leaf in leaves(task.observations).values():
        picture = image_layout(leaf)
        if (
            picture.is_large
            if picture
            else isinstance(leaf, Box) and leaf.dtype.startswith("float")
        ):
            return _OTHER_STEPS_PER_SECOND
    return _BOARD_STEPS_PER_SECOND
