"""The progress display of a run or a sweep: live on a terminal, plain lines anywhere else."""

import collections
import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from glueq.common.notices import notices_shown_by
from glueq.common.terminal import duration, say
from glueq.experiment.progress import Observer, Status
from glueq.storage.logs import EpochRow

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_LINE_SECONDS = 10.0
_SPEED_WINDOW_SECONDS = 20.0


class Display(logging.Handler):
    """Prints lines and notices and, on a terminal, keeps a live view below them."""

    def __init__(self, quiet: bool) -> None:
        super().__init__()
        self._quiet = quiet
        self._shown_at = time.monotonic()
        self._live: Live | None = None
        if not quiet and sys.stdout.isatty():
            from rich import live

            self._live = live.Live(
                auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )

    def say(self, text: str) -> None:
        """Print a line that stays, unless the display is quiet."""
        if self._live is not None:
            with _terminal_may_be_closed():
                self._live.console.print(
                    text, markup=False, highlight=False, emoji=False, soft_wrap=True
                )
        elif not self._quiet:
            say(text)

    def emit(self, record: logging.LogRecord) -> None:
        text = f"glueq: {record.getMessage()}"
        if self._live is None:
            say(text, sys.stderr)
        else:
            self.say(text)

    def is_due(self, line_seconds: float, view_seconds: float = 0.0) -> bool:
        """Whether that long has passed since `show` last printed a line, or drew the view."""
        interval_seconds = line_seconds if self._live is None else view_seconds
        return not self._quiet and time.monotonic() - self._shown_at >= interval_seconds

    def show(self, line: str, view: Callable[[int], "RenderableType"]) -> None:
        """Draw `view(the terminal's height)` in place of the last, or else print `line`."""
        self._shown_at = time.monotonic()
        if self._live is None:
            self.say(line)
            return
        with _terminal_may_be_closed():
            self._live.start()
            self._live.console.show_cursor()  # or a kill would leave the terminal without one
            self._live.update(view(self._live.console.height), refresh=True)

    def close(self) -> None:
        if self._live is not None:
            with _terminal_may_be_closed():
                self._live.stop()
        super().close()


@contextlib.contextmanager
def open_display(quiet: bool) -> Iterator[Display]:
    """A display that is the handler of glueq's notices while it is open."""
    with contextlib.closing(Display(quiet)) as display, notices_shown_by(display):
        yield display


@contextlib.contextmanager
def _terminal_may_be_closed() -> Iterator[None]:
    try:
        yield
    except OSError:
        say("")  # fails likewise, and sends all later output nowhere


class TrainingProgress(Observer):
    """Shows a run's steps, speed, recent score and time left, and each evaluation's result."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._recent: collections.deque[tuple[float, int]] = collections.deque()
        self._training_seconds = self._evaluation_seconds = 0.0
        self._updated_at = time.monotonic()

    def progress(self, status: Status) -> None:
        phase = f"{'evaluation' if status.evaluating else 'epoch'} {status.epoch}"
        summary = self._summary(status)
        if self._display.is_due(_LINE_SECONDS):
            self._display.show(f"{phase}  {summary}", lambda _: _bar(phase, status, summary))

    def evaluated(self, result: EpochRow) -> None:
        error = "" if result.standard_error is None else f" ± {result.standard_error:.2f}"
        mean_q = ""
        if (q := result.mean_q) is not None:
            mean_q = f", hold-out Q {q:.3g}" if abs(q) < 100 else f", hold-out Q {q:,.0f}"
        capped = f", {result.capped_episodes} stopped at the frame cap" * bool(
            result.capped_episodes
        )
        self._display.say(
            f"epoch {result.epoch}: evaluation score {result.reward_per_epoch:.2f}{error} "
            f"({result.num_episodes} game{'s' * (result.num_episodes != 1)}{capped}){mean_q}; "
            f"{result.step:,} steps, {result.frames:,} frames, {duration(result.seconds)}"
        )

    def _summary(self, status: Status) -> str:
        speed = self._training_speed(status)
        about = "~" * status.last_step_is_estimate
        parts = [f"{status.step:,}/{about}{status.last_step:,} steps"]
        if status.evaluating:
            games = f"{status.evaluation_episodes} game{'s' * (status.evaluation_episodes != 1)}"
            parts.append(f"{status.evaluation_steps:,} evaluation steps, {games} over")
        elif speed:
            parts.append(f"{speed:,.0f}/s")
        if status.recent_score is not None and not status.evaluating:
            parts.append(f"score {status.recent_score:.1f}")
        if speed:
            with_evaluation = 1 + self._evaluation_seconds / self._training_seconds
            parts.append(
                f"{duration((status.last_step - status.step) / speed * with_evaluation)} left"
            )
        return "  ".join(parts)

    def _training_speed(self, status: Status) -> float:
        """Steps a second of late, on a clock that stands still during evaluation."""
        now = time.monotonic()
        elapsed, self._updated_at = now - self._updated_at if self._recent else 0.0, now
        if status.evaluating:
            self._evaluation_seconds += elapsed
        else:
            self._training_seconds += elapsed
        if not status.evaluating or not self._recent:
            self._recent.append((self._training_seconds, status.step))
        while (
            len(self._recent) > 2
            and self._training_seconds - self._recent[0][0] > _SPEED_WINDOW_SECONDS
        ):
            self._recent.popleft()
        seconds, step = self._recent[0]
        return (status.step - step) / (self._training_seconds - seconds or math.inf)


def _bar(phase: str, status: Status, summary: str) -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table

    columns = Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True)
    row = Table.grid(*columns, padding=(0, 1), expand=True)
    row.add_row(phase, ProgressBar(status.last_step, status.step), summary)
    return row
