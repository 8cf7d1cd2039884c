"""The pretend GPUs' streams and graphs, with the traps that torch's have."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from types import SimpleNamespace

import torch

from simulated_gpu.recording import Recording

POOL_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Stream:
    """Outside a capture, nothing runs later than it is launched, so waiting does nothing."""

    # For each stream in the capture under way, the recorded steps that its next one follows.
    captured: dict = dataclasses.field(compare=False)
    gpu: int
    stream_id: int | None  # in the pool, or None for the default stream
    priority: int = 0

    def record_event(self):
        return self.captured.get(self)

    def wait_event(self, event):
        if event is not None:
            self.captured[self] = self.captured.get(self, frozenset()) | event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Graph:
    """Like torch's, it uses its streams' cuBLAS workspaces. Dropping it frees its own stream's.

    A workspace that is made during the capture lies in the graph's pool, and lasts as long as it.
    """

    def __init__(self, streams):
        self._streams = streams
        self.stream = self.recording = None
        self.borrowed = {}  # the workspaces from before the capture

    def replay(self):
        workspaces = self._streams.workspaces
        if any(workspaces.get(stream) is not each for stream, each in self.borrowed.items()):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        self.recording.replay()

    def __del__(self):
        self._streams.workspaces.pop(self.stream, None)


def _as_class(make):
    """Annotations need a class."""
    return type("Pretend", (), {"__new__": lambda _, *arguments: make(*arguments)})


class Streams:
    def __init__(self):
        self.current_gpu = 0
        self.captured_on = []  # a stream for each graph that is not empty
        self.workspaces, self._earlier_workspaces = {}, {}
        self._captured = {}
        self._current = [Stream(self._captured, gpu, None) for gpu in (0, 1)]
        self._pools = collections.defaultdict(lambda: itertools.cycle(range(POOL_SIZE)))
        self._capture = None

    def replacements(self):
        """For the attributes of `torch.cuda`."""
        return {
            "current_device": lambda: self.current_gpu,
            "device": self._on_device,
            "current_stream": lambda device=None: self._current[self.index(device)],
            "Stream": _as_class(self._new_stream),
            "stream": self._on_stream,
            "CUDAGraph": _as_class(functools.partial(Graph, self)),
            "graph": self._capturing,
            "is_current_stream_capturing": lambda: self._capture is not None,
        }

    def index(self, device=None):
        index = None if device is None else torch.device(device).index
        return self.current_gpu if index is None else index

    def recording_on(self, gpu):
        """A real capture would miss, without a word, what is launched on any other stream."""
        stream = self._current[gpu]
        self.workspaces.setdefault(stream, object())
        if self._capture is None:
            return None
        assert stream in self._captured, "the capture misses this work"
        if stream in self._earlier_workspaces:
            self._capture.borrowed[stream] = self._earlier_workspaces[stream]
        return self._capture.recording

    @contextlib.contextmanager
    def on_host(self):
        """No capture sees what is computed in this block."""
        recording = self._capture.recording if self._capture else SimpleNamespace()
        recording.is_on_host = True
        try:
            yield
        finally:
            recording.is_on_host = False

    def _new_stream(self, device=None, priority=0):
        gpu = self.index(device)
        return Stream(self._captured, gpu, next(self._pools[gpu, priority]), priority)

    def _steps_before(self, gpu, step):
        stream = self._current[gpu]
        before = self._captured[stream]
        self._captured[stream] = before | {step}
        return before

    @contextlib.contextmanager
    def _on_device(self, device):
        before, self.current_gpu = self.current_gpu, self.index(device)
        try:
            yield
        finally:
            self.current_gpu = before

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self._current[stream.gpu] = self._current[stream.gpu], stream
        try:
            with self._on_device(f"cuda:{stream.gpu}"):
                yield
        finally:
            self._current[stream.gpu] = before

    @functools.cached_property
    def _shared_capture_stream(self):
        return self._new_stream()

    @contextlib.contextmanager
    def _capturing(self, graph, stream=None, capture_error_mode="global"):
        graph.stream = stream = stream or self._shared_capture_stream
        self._earlier_workspaces = dict(self.workspaces)
        graph.recording = Recording(functools.partial(self._steps_before, stream.gpu))
        self._capture, self._captured[stream] = graph, frozenset()
        before, self._current[stream.gpu] = self._current[stream.gpu], stream
        try:
            with graph.recording:
                yield
            has_work = bool(self._captured[stream])
            assert all(each <= self._captured[stream] for each in self._captured.values()), (
                "unjoined"
            )
        finally:
            self._capture = None
            self._captured.clear()
            if graph.recording.is_spoilt:  # and its stream stays current
                raise torch.AcceleratorError("CUDA error: failed due to a previous error")
            self._current[stream.gpu] = before
        if has_work:
            self.captured_on.append(stream)
