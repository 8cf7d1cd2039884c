"""The video that a finished run gives its trackers."""

from collections.abc import Callable
from pathlib import Path

from glueq.common.errors import StoppedError
from glueq.common.extras import has_extra
from glueq.looking.settings import WatchSettings
from glueq.looking.watching import film
from glueq.storage.network_file import BEST_NAME
from glueq.trackers.tracker import TrackedRun

_SECONDS, _PIXELS = 15.0, 336


def final_video(run: TrackedRun, notice: Callable[[str], None]) -> Path | None:
    """The last that `--keep-video` kept, or else the best network's first game, filmed now."""
    videos = run.folder.glob("best_game_*")
    kept = {int(epoch): each for each in videos if (epoch := each.stem.split("_")[-1]).isdecimal()}
    if kept and run.config.get("keep_video"):
        return kept[max(kept)]
    if not (run.folder / BEST_NAME).is_file():
        return None
    if run.config.get("env") == "classic" or run.config.get("single_instance"):
        return None  # no second instance can be made
    path = run.folder / ("final.mp4" if has_extra("video") else "final.gif")
    own = WatchSettings(out=str(path), episodes=1, seconds=_SECONDS, height=_PIXELS)
    try:
        film(run.folder, {"device": "cpu", "threads": 1}, own, lambda _: None)
    except StoppedError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        notice(f"the trackers get no video ({reason}); --keep-video would give them a test's")
        return None
    return path
