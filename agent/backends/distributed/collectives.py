"""The collective calls between ranks. Messages go by Gloo, and tensors on GPUs by NCCL."""

import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from glueq.agent.backends.distributed import messages
from glueq.common.isolation import variables_set

_ALIGNMENT_ELEMENTS = 64


class FlatBuffer:
    """Each of `views` is laid out as its model, which the fused optimizers assume."""

    def __init__(self, models: Sequence[Tensor]) -> None:
        sizes: dict[torch.dtype, int] = {}
        starts = []
        for model in models:
            starts.append(sizes.get(model.dtype, 0))
            sizes[model.dtype] = starts[-1] + model.numel() + -model.numel() % _ALIGNMENT_ELEMENTS
        by_type = {dtype: models[0].new_zeros(size, dtype=dtype) for dtype, size in sizes.items()}
        self.buffers = list(by_type.values())  # only a user's module has more than one
        self.views = [
            by_type[model.dtype].as_strided(model.shape, torch.empty_like(model).stride(), start)
            for model, start in zip(models, starts, strict=True)
        ]

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor], scale: float = 1.0) -> None:
        for view, tensor in zip(self.views, tensors, strict=True):
            if scale == 1:
                view.copy_(tensor)
            else:
                torch.mul(tensor, scale, out=view)

    @torch.no_grad()
    def unpack(self, tensors: Sequence[Tensor]) -> None:
        for view, tensor in zip(self.views, tensors, strict=True):
            tensor.copy_(view)


# torch.distributed does not declare what it exports.
# mypy: disable-error-code="attr-defined, name-defined"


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

    def start(self, collective: str, buffer: Tensor, *root: int) -> BackgroundCall:
        group, stream = self._group, torch.cuda.current_stream(buffer.device)

        def call() -> None:
            with torch.cuda.stream(stream):  # each thread has its own current GPU and stream
                getattr(group, collective)(buffer, *root).wait()

        return BackgroundCall(call)

    def close(self) -> None:
        abort = BackgroundCall(self._group.abort)
        del self._group  # its destructor may wait too, and so is left to that thread
        with contextlib.suppress(RuntimeError):  # the caller has a better error to report
            abort.finishes_within(_TO_ABORT)


# torch.distributed does not declare what it exports.
# mypy: disable-error-code="attr-defined, name-defined"


# All are ready by then, so this runs out only if one of them dies in that moment.
_TO_CONNECT = datetime.timedelta(seconds=10)
_TO_ANSWER = datetime.timedelta(days=365)  # a slow learner is waited for
_BETWEEN_LOOKS = datetime.timedelta(seconds=0.2)


class BrokenLinkError(Exception):
    """Another learner has left, or died."""


class Link:
    """The groups are its own, since the default group is that of a user's program."""

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        size: int,
        on_one_host: bool,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self.rank, self.size = store, rank, size
        self._on_one_host, self._while_waiting = on_one_host, while_waiting
        # No local variable may hold these: a traceback would keep their sockets open.
        self._gloo: Any = None
        self._nccl: NcclGroup | None = None
        self._pending: Any = None
        with _as_broken_link():
            self._gloo = _gloo_group(store, rank, size, on_one_host)

    def close(self) -> None:
        if self._nccl is not None:
            self._nccl.close()
        self._pending = self._nccl = self._gloo = None

    def use_gpus(self) -> None:
        store = distributed.PrefixStore("nccl", self._store)
        self._nccl = NcclGroup(store, self.rank, self.size, self._on_one_host, _TO_ANSWER)

    def send(self, message: Any) -> None:
        """Rank 0's half of `receive`."""
        data = torch.frombuffer(bytearray(messages.encode(message)), dtype=torch.uint8)
        self._call("broadcast", torch.tensor([len(data)]), 0)
        self._call("broadcast", data, 0)

    def receive(self, kind: Any) -> Any:
        size_bytes = torch.tensor([0])
        self._call("broadcast", size_bytes, 0)
        data = torch.empty(int(size_bytes), dtype=torch.uint8)
        self._call("broadcast", data, 0)
        return messages.decode(data.numpy().data, kind)

    def wait_for_all(self) -> None:
        self.add_up_on_host(torch.zeros(1))

    def add_up_on_host(self, numbers: Tensor) -> None:
        self._call("allreduce", numbers)

    def broadcast(self, bundle: FlatBuffer) -> None:
        """From rank 0."""
        for buffer in bundle.buffers:
            self._move("broadcast", buffer.view(torch.uint8), 0)

    def add_up(self, bundle: FlatBuffer) -> None:
        """Every rank gets the sum."""
        for buffer in bundle.buffers:
            self._move("allreduce", buffer)

    def _move(self, collective: str, buffer: Tensor, *root: int) -> None:
        if self._nccl is None:
            self._call(collective, buffer, *root)
            return
        # NCCL may wait for a dead learner for ever, but Gloo's sockets show a death at once. So
        # all keep asking by Gloo whether any is still busy.
        call = self._nccl.start(collective, buffer, *root)
        while True:
            with _as_broken_link():
                busy = torch.tensor([int(not call.finishes_within(_BETWEEN_LOOKS))])
            self._call("allreduce", busy)
            if not busy.item():
                return
            self._while_waiting()

    def _call(self, collective: str, *arguments: Any) -> None:
        """It waits a little at a time, so that signals are handled and a death is noticed."""
        with _as_broken_link():
            self._pending = getattr(self._gloo, collective)(*arguments)
        looked_at = time.monotonic()
        while not self._pending.is_completed():
            with contextlib.suppress(RuntimeError):
                self._pending.wait(_BETWEEN_LOOKS)
            if time.monotonic() - looked_at > _BETWEEN_LOOKS.total_seconds():
                looked_at = time.monotonic()
                self._while_waiting()
        with _as_broken_link():
            self._pending.wait()


def _gloo_group(store: distributed.Store, rank: int, size: int, on_one_host: bool) -> Any:
    kind: Any = distributed.ProcessGroupGloo
    store = distributed.PrefixStore("gloo", store)
    if on_one_host:
        # Left alone, Gloo listens on GLOO_SOCKET_IFNAME, or on the address of this host's name.
        options = kind._Options()
        options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = _TO_CONNECT
        group = kind(store, rank, size, options)
    else:
        group = kind(store, rank, size, _TO_CONNECT)
    group._set_default_timeout(_TO_ANSWER)
    return group


@contextlib.contextmanager
def _as_broken_link() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BrokenLinkError(str(error).partition("\n")[0]) from None
