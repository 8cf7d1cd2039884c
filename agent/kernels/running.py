"""Running a program on tensors, with a team of threads that sleep when there is no work."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from glueq.agent.backends.recording import perform, workspace
from glueq.agent.kernels.library import Library
from glueq.agent.kernels.plan import Program

_BOARD_WORDS = 16


class Team:
    """The calling thread and its helpers. While one caller has the helpers, others work alone."""

    def __init__(self, library: Library, threads: int) -> None:
        word = ctypes.c_int64
        self.run_alone = ctypes.CFUNCTYPE(None, word, word, word, word)(library.address("run"))
        self._assist = ctypes.CFUNCTYPE(None, word, word)(library.address("assist"))
        self._board = np.zeros(_BOARD_WORDS, np.int64)
        if sys.platform == "win32":
            sleep = ctypes.windll.kernel32.Sleep
        else:
            sleep = ctypes.CDLL(None).usleep
        self._shared = self._board.ctypes.data, ctypes.cast(sleep, ctypes.c_void_p).value
        self._in_use = threading.Lock()
        self._alarms = [threading.Lock() for _ in range(threads - 1)]  # each is held during a sleep
        for number, alarm in enumerate(self._alarms, 1):
            alarm.acquire()
            helper = functools.partial(self._help, number, alarm)
            threading.Thread(target=helper, name="glueq-kernels", daemon=True).start()

    def run_together(self, program: int, addresses: int) -> None:
        if not self._in_use.acquire(blocking=False):
            return self.run_alone(program, addresses, 0, 0)
        try:
            for alarm in self._alarms:
                if alarm.locked():
                    alarm.release()
            self.run_alone(program, addresses, *self._shared)
        finally:
            self._in_use.release()

    def _help(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self._assist(self._shared[0], number)


@functools.cache
def team_of(library: Library, threads: int) -> Team:
    """All of a process's networks share one."""
    return Team(library, threads)


if hasattr(os, "register_at_fork"):  # a child has none of the helpers
    os.register_at_fork(after_in_child=team_of.cache_clear)


def run(program: Program, threads: int, kept: Tensor | None, arguments: Sequence[Tensor]) -> None:
    """Run it now, and again whenever a recording that is being made is replayed."""
    threads = threads if program.is_parallel else 1
    team, scratch_bytes = team_of(program.library, threads), threads * program.scratch_bytes
    memory = workspace(scratch_bytes + program.shared_bytes)
    scratch = memory.data_ptr()
    own = 0, scratch, program.constants_address, scratch + scratch_bytes
    places = *own, 0 if kept is None else kept.data_ptr(), *map(Tensor.data_ptr, arguments)
    addresses = (ctypes.c_int64 * len(places))(*places)
    pointers = program.address, ctypes.addressof(addresses)
    call = team.run_together if threads > 1 else team.run_alone
    used = program, addresses, memory, kept, *arguments
    perform(functools.partial(call, *pointers, *(() if threads > 1 else (0, 0))), used)
