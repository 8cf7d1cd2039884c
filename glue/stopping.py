"""Requests to stop. They are only noted when they come, and acted on between rounds."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from glueq.glue import stalls
from glueq.glue.errors import GlueqError, StalledError, StoppedError

_SIGNAL_MEANINGS = {"SIGINT": "INT", "SIGBREAK": "INT", "SIGTERM": "TERM", "SIGHUP": "TERM"}
_SIGNAL_SPREAD_SECONDS = 0.25  # a scheduler signals a job's processes one by one

_listening: list["StopRequest"] = []


def is_signalled() -> bool:
    """Whether this process has been asked to stop, or is within a moment."""
    if _listening and not _listening[-1].signal_name:
        time.sleep(_SIGNAL_SPREAD_SECONDS)
    return any(stop.signal_name for stop in _listening)


class StopRequest:
    def __init__(self) -> None:
        self.signal_name = ""  # "INT" or "TERM", once asked to save and stop
        self.has_failed = False  # all that is left to do is to rescue what a live role still holds
        # From the request on, told twice a second while a user's code runs. Its argument counts
        # the tries at interrupting the present call.
        self.on_busy: Callable[[int], None] = lambda _: None
        self._cause_to_abandon: GlueqError | None = None
        self._handlers: dict[int, Callable[[int, FrameType | None], None]] = {}
        self._given_up: stalls.RoleCall | None = None
        self._stall, self._interruptions = "", 0

    def request(self, signal_name: str) -> None:
        self.signal_name = self.signal_name or ("INT" if signal_name == "INT" else "TERM")

    def abandon(self, cause: GlueqError) -> None:
        """Ask to give up without saving, even in the middle of a call."""
        self._cause_to_abandon = self._cause_to_abandon or cause

    def raise_if_abandoned(self) -> None:
        if self._cause_to_abandon is not None:
            raise self._cause_to_abandon

    def raise_if_requested(self) -> None:
        if self.signal_name:
            raise StoppedError(self.signal_name)
        self.raise_if_abandoned()

    @contextlib.contextmanager
    def on_signals(self, second_interrupt_aborts: bool = True) -> Iterator[None]:
        """Turn Ctrl-C, TERM and HUP into requests, as far as this system and thread have them.

        A call that stalls meanwhile is reported, and interrupted if it holds up a request.
        """
        interrupts, process_id = 0, os.getpid()

        def handle(number: int, _frame: FrameType | None) -> None:
            nonlocal interrupts
            if os.getpid() != process_id:  # a fork of a user's, which `terminate()` must end
                if number == signal.SIGTERM:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)
                return
            if self._given_up is not None and self._given_up is stalls.open_call():
                raise StalledError(f"{self._stall}, so the run stops without a new checkpoint")
            meaning = _SIGNAL_MEANINGS[signal.Signals(number).name]
            self.request(meaning)
            interrupts += meaning == "INT"
            if meaning == "INT" and interrupts > 1 and second_interrupt_aborts:
                raise KeyboardInterrupt

        with contextlib.ExitStack() as resources:
            if threading.current_thread() is threading.main_thread():
                resources.callback(setattr, self, "_handlers", self._handlers)
                self._handlers = {}
                _listening.append(self)
                resources.callback(_listening.pop)
                for name in _SIGNAL_MEANINGS:
                    number = getattr(signal, name, None)
                    if number is None:
                        continue
                    under_nohup = name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                    if not under_nohup:
                        resources.callback(signal.signal, number, signal.signal(number, handle))
                        self._handlers[number] = handle
            with self.reporting_stalls():
                yield

    @contextlib.contextmanager
    def reporting_stalls(self) -> Iterator[None]:
        """Those of the calls that this thread makes."""
        watch, done = stalls.StallWatch(self._give_up), threading.Event()
        threading.Thread(target=self._watch, args=(watch, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def reclaim_signals(self) -> None:
        """Undo what a user's code has done to the handlers, as Qt and ROS programs do."""
        for number, handle in self._handlers.items():
            signal.signal(number, handle)

    def _watch(self, watch: stalls.StallWatch, done: threading.Event) -> None:
        while not done.wait(stalls.TICK_SECONDS):
            watch.tick(bool(self.signal_name), self._cause_to_abandon is not None)
            call = watch.call
            if self.signal_name and call is not None and call.code == "user":
                self.on_busy(self._interruptions if call is self._given_up else 0)

    def _give_up(self, call: stalls.RoleCall, stall: str) -> None:
        """Have the signal handler raise inside the call."""
        self._interruptions = self._interruptions + 1 if call is self._given_up else 1
        self._given_up, self._stall = call, stall
        if self._handlers and signal.getsignal(signal.SIGTERM) is self._handlers[signal.SIGTERM]:
            if hasattr(signal, "pthread_kill"):  # which also ends a wait in the system
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            else:
                signal.raise_signal(signal.SIGTERM)
