"""NCCL's collective calls, made so that a learner's death neither hangs nor aborts the others."""

# torch.distributed does not declare what it exports.
# mypy: disable-error-code="attr-defined, name-defined"

import contextlib
import datetime
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from glueq.glue.variables import variables_set

_TO_ABORT = datetime.timedelta(seconds=2)

# torch reads these when a group is made. Without them it starts a watchdog, which answers an error
# by aborting the process. With them, `wait` raises the error.
_LEAVE_ERRORS_TO_US = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


class BackgroundCall:
    """A call on a thread of its own, which is left behind if it never returns."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(None, self._run, "glueq-nccl", [work], daemon=True)
        self._thread.start()

    def finishes_within(self, time: datetime.timedelta) -> bool:
        """It raises what the call raised."""
        self._thread.join(time.total_seconds())
        is_finished = not self._thread.is_alive()
        if self._error is not None:
            raise self._error
        return is_finished

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error


class NcclGroup:
    """Its calls run in the background, since any may block for ever, as may an abort.

    The first connects the learners, and later ones connect them again for each algorithm.
    """

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        size: int,
        on_one_host: bool,
        timeout: datetime.timedelta,
    ) -> None:
        if on_one_host:
            os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = timeout
        with variables_set(_LEAVE_ERRORS_TO_US):  # a user's groups keep theirs
            self._group: Any = distributed.ProcessGroupNCCL(store, rank, size, options)

    def start(self, collective: str, buffer: Tensor, root: int) -> BackgroundCall:
        group, stream = self._group, torch.cuda.current_stream(buffer.device)

        def call() -> None:
            with torch.cuda.stream(stream):  # each thread has its own current GPU and stream
                getattr(group, collective)(buffer, root).wait()

        return BackgroundCall(call)

    def close(self) -> None:
        abort = BackgroundCall(self._group.abort)
        del self._group  # its destructor may wait too, and so is left to that thread
        with contextlib.suppress(RuntimeError):  # the caller has a better error to report
            abort.finishes_within(_TO_ABORT)
