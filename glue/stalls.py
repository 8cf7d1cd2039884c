"""Noticing a call to a role that does not return: name the role, and show where it stands."""

import collections
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Literal

TICK_SECONDS = 0.5
REPORT_SECONDS = {"user": 20.0, "own": 30.0, "remote": 30.0}
"""How long a call may last before it is reported, by whose code it runs."""

_START_UP_SECONDS = 120.0  # the same for glueq's own start-up, which imports torch
# These three count from a request to stop.
STOP_REPORT_SECONDS = 5.0
STOP_STEP_SECONDS = 10.0
_STOP_CALL_SECONDS = 45.0

_USELESS_STEP_SECONDS = 2.0  # once the run is over, and nobody waits for the step's result
_SHOWN_FRAMES = 12

_open_calls: dict[int, "RoleCall | None"] = {}  # each thread's innermost


class RoleCall:
    """Marks a `with` block as one call: to a user's code, to glueq's own role, or to a peer."""

    __slots__ = ("_outer", "code", "name", "role")

    def __init__(self, role: str, name: str, code: Literal["user", "own", "remote"]) -> None:
        self.role, self.name, self.code = role, name, code

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._outer = _open_calls.get(thread)
        _open_calls[thread] = self

    def __exit__(self, *_: object) -> None:
        _open_calls[threading.get_ident()] = self._outer


def open_call() -> RoleCall | None:
    return _open_calls.get(threading.get_ident())


class StallWatch:
    """Follows the calls of the thread that made it, from another thread that calls `tick`.

    It counts ticks and not the clock, which runs on while a process is paused. A call may always
    take twice as long as the longest of its name so far, so a slow role is reported only once.
    """

    def __init__(self, give_up: Callable[[RoleCall, str], None]) -> None:
        self._give_up = give_up
        self._thread = threading.get_ident()
        self.call: RoleCall | None = None
        self._seconds = self._stopping_seconds = 0.0
        self._is_reported = False
        self._longest: dict[tuple[str, str], float] = collections.defaultdict(float)

    def tick(self, is_stopping: bool, is_over: bool) -> None:
        if (call := _open_calls.get(self._thread)) is not self.call:
            if self.call is not None:
                key = self.call.role, self.call.name
                self._longest[key] = max(self._longest[key], self._seconds)
            self.call, self._is_reported = call, False
            self._seconds = self._stopping_seconds = 0.0
            return
        if call is None:
            return
        self._seconds += TICK_SECONDS
        self._stopping_seconds += TICK_SECONDS * is_stopping
        is_unusual = self._seconds > 2 * self._longest[call.role, call.name]
        is_step = call.code == "user" and call.name.endswith("step")
        stall = f"the {call.role} has not returned from {call.name} for {self._seconds:.0f} seconds"
        if is_unusual and not self._is_reported and self._is_late(call):
            self._is_reported = True
            with contextlib.suppress(OSError, ValueError):  # the terminal may be closed
                print(f"glueq: {stall}{self._stack(call)}", file=sys.stderr, flush=True)
        # The built-in agent is always waited for: without it, there is nothing to save.
        may_give_up = call.code == "user" or (call.code, call.role) == ("remote", "environment")
        grace_seconds = STOP_STEP_SECONDS if is_step else _STOP_CALL_SECONDS
        if (is_unusual and may_give_up and self._stopping_seconds >= grace_seconds) or (
            is_over and is_step and self._stopping_seconds >= _USELESS_STEP_SECONDS
        ):
            self._give_up(call, stall)

    def _is_late(self, call: RoleCall) -> bool:
        if call.code != "user" and call.name in ("describe", "init"):
            return self._seconds >= _START_UP_SECONDS
        return (
            self._seconds >= REPORT_SECONDS[call.code]
            or self._stopping_seconds >= STOP_REPORT_SECONDS
        )

    def _stack(self, call: RoleCall) -> str:
        """The innermost frames; of a user's code, only its own."""
        if call.code == "remote":
            return ""
        frames: list[tuple[FrameType, int]] = []
        for frame, line in traceback.walk_stack(sys._current_frames()[self._thread]):
            is_ours = frame.f_globals.get("__name__", "").startswith("glueq.")
            if call.code == "user" and is_ours and frames:
                break
            frames.append((frame, line))
        summary = traceback.StackSummary.extract(reversed(frames[:_SHOWN_FRAMES]))
        return ", and is at:\n" + "".join(summary.format()).rstrip()
