"""The progress display: a live bar on a terminal, plain lines anywhere else."""

import collections
import contextlib
import math
import sys
import time
from collections.abc import Iterator

from glueq.experiment.progress import Observer, Status
from glueq.storage.logs import EpochRow
from glueq.terminal import duration, say

_LINE_SECONDS = 10.0
_SPEED_WINDOW_SECONDS = 20.0


class Quiet(Observer):
    def say(self, text: str) -> None:
        pass

    def notice(self, text: str) -> None:
        say(f"glueq: {text}", sys.stderr)


class PlainLines(Quiet):
    def __init__(self) -> None:
        self._recent: collections.deque[tuple[float, int]] = collections.deque()
        self._training_seconds = self._testing_seconds = 0.0
        self._updated_at = self._printed_at = time.monotonic()

    def say(self, text: str) -> None:
        say(text)

    def progress(self, status: Status) -> None:
        summary = self._summary(status)
        if time.monotonic() - self._printed_at >= _LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"{_phase(status)}  {summary}")

    def tested(self, result: EpochRow) -> None:
        error = "" if result.standard_error is None else f" ± {result.standard_error:.2f}"
        mean_q = "" if result.mean_q is None else f", hold-out Q {result.mean_q:.3g}"
        capped = f", {result.capped_episodes} stopped at the frame cap" * bool(
            result.capped_episodes
        )
        self.say(
            f"epoch {result.epoch}: test score {result.reward_per_epoch:.2f}{error} "
            f"({result.num_episodes} game{'s' * (result.num_episodes != 1)}{capped}){mean_q}; "
            f"{result.step:,} steps, {result.frames:,} frames, {duration(result.seconds)}"
        )

    def _summary(self, status: Status) -> str:
        speed = self._training_speed(status)
        about = "~" * status.last_step_is_estimate
        parts = [f"{status.step:,}/{about}{status.last_step:,} steps"]
        if status.testing:
            games = f"{status.test_games} game{'s' * (status.test_games != 1)}"
            parts.append(f"{status.test_steps:,} test steps, {games} over")
        elif speed:
            parts.append(f"{speed:,.0f}/s")
        if status.recent_score is not None and not status.testing:
            parts.append(f"score {status.recent_score:.1f}")
        if speed:
            with_tests = 1 + self._testing_seconds / self._training_seconds
            parts.append(f"{duration((status.last_step - status.step) / speed * with_tests)} left")
        return "  ".join(parts)

    def _training_speed(self, status: Status) -> float:
        """Steps a second of late, on a clock that stands still during tests."""
        now = time.monotonic()
        elapsed, self._updated_at = now - self._updated_at if self._recent else 0.0, now
        if status.testing:
            self._testing_seconds += elapsed
        else:
            self._training_seconds += elapsed
        if not status.testing or not self._recent:
            self._recent.append((self._training_seconds, status.step))
        while (
            len(self._recent) > 2
            and self._training_seconds - self._recent[0][0] > _SPEED_WINDOW_SECONDS
        ):
            self._recent.popleft()
        seconds, step = self._recent[0]
        return (status.step - step) / (self._training_seconds - seconds or math.inf)


class LiveBar(PlainLines):
    def __init__(self) -> None:
        from rich import progress

        super().__init__()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[summary]}"),
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", summary="")

    def say(self, text: str) -> None:
        with _terminal_may_be_closed():
            self._bar.console.print(
                text, markup=False, highlight=False, emoji=False, soft_wrap=True
            )

    def notice(self, text: str) -> None:
        self.say(f"glueq: {text}")

    def progress(self, status: Status) -> None:
        self._bar.update(
            self._task,
            description=_phase(status),
            completed=status.step,
            total=status.last_step,
            summary=self._summary(status),
        )
        with _terminal_may_be_closed():
            self._bar.start()
            self._bar.console.show_cursor()  # or a kill would leave the terminal without one
            self._bar.refresh()

    def close(self) -> None:
        with _terminal_may_be_closed():
            self._bar.stop()


@contextlib.contextmanager
def open_display(quiet: bool) -> Iterator[Quiet]:
    if quiet or not sys.stdout.isatty():
        yield Quiet() if quiet else PlainLines()
    else:
        with contextlib.closing(LiveBar()) as bar:
            yield bar


@contextlib.contextmanager
def _terminal_may_be_closed() -> Iterator[None]:
    try:
        yield
    except OSError:
        say("")  # fails likewise, and sends all later output nowhere


def _phase(status: Status) -> str:
    return f"{'testing' if status.testing else 'epoch'} {status.epoch}"
