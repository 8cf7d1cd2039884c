"""Setting up what a run writes and shows, and refusing early what it could not."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from glueq.common.errors import BadInputError
from glueq.experiment.settings import OutputSettings
from glueq.experiment.visualisation import BestEpisodeVideo, Clip, Screen
from glueq.glue.roles import BatchEnvironment
from glueq.request import Request
from glueq.startup import Started
from glueq.storage.run_folder import RunFolder, RunStore
from glueq.trackers.following import require_extras

_ATARI_FRAMES_PER_SECOND = 60
_SHORT_VIDEO_SECONDS = 5


def check(request: Request) -> None:
    output, place = OutputSettings.take_from(request.given), request.place
    if output.write == "nothing" and (place.run_dir or place.resume.lower() == "auto"):
        raise BadInputError("--run-dir names a folder, but --write nothing makes none")
    if output.write != "all" and place.max_restarts:
        raise BadInputError(
            f"--max-restarts needs checkpoints, but --write {output.write} has none"
        )
    require_extras(request.given)


def create_store(request: Request, started: Started) -> RunStore:
    settings = started.settings
    if settings["write"] == "nothing":
        return RunStore()
    if request.place.run_dir:
        folder = RunFolder.create(Path(request.place.run_dir))
    else:
        name = re.sub(r"[^\w.-]+", "-", re.split("[:/]", started.task.name)[-1]) or "run"
        numbers = settings.get("learning_rate", 0), settings.get("discount", 0)  # random has none
        folder = RunFolder.create_named(settings["experiment_prefix"] or name, *numbers)
    choose_files(folder, settings)
    return folder


def choose_files(folder: RunFolder, settings: Mapping[str, Any]) -> None:
    if settings["write"] == "logs":
        folder.write_logs_only()


@contextlib.contextmanager
def open_screen(
    settings: Mapping[str, Any], environment: BatchEnvironment, notice: Callable[[str], None]
) -> Iterator[Screen | None]:
    if not settings.get("display_screen"):
        yield None
        return
    from glueq.analysis.window import Window

    with Window("glueq") as window:
        yield Screen(environment, window.show, notice)


def best_games(
    started: Started,
    environment: BatchEnvironment,
    folder: Path | None,
    notice: Callable[[str], None],
) -> BestEpisodeVideo | None:
    if folder is None or not started.settings["keep_video"]:
        return None
    from glueq.analysis.video import VideoWriter, can_write_mp4

    suffix = ".mp4" if can_write_mp4() else ".gif"

    def write(epoch: int, reel: Clip) -> None:
        # Only Atari's clock is known. Elsewhere, a short game is slowed down to be seen.
        rate = min(max(len(reel) / _SHORT_VIDEO_SECONDS, 2), 30)
        if started.task.applied:
            rate = _ATARI_FRAMES_PER_SECOND / started.task.applied.frame_skip
        with VideoWriter(folder / f"best_game_{epoch}{suffix}", rate) as video:
            for picture in reel:
                video.add(picture)

    return BestEpisodeVideo(environment, len(started.test_copies), write, notice)
