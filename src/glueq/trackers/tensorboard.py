"""A run's metrics as one TensorBoard file, which a resume cuts back like any other log."""

import io
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore

from glueq.storage.run_folder import EVENTS_NAME
from glueq.trackers.tracker import Point, TrackedRun, Tracker


class TensorBoard(Tracker):
    """Appends each metric to the run folder's event file.

    TensorBoard's server keeps only the last value that a metric has at a step. So the value that
    is written is the mean of all that the metric has had at that step.
    """

    title = "TensorBoard"

    def __init__(self, run: TrackedRun) -> None:
        super().__init__(run)
        self._path = run.folder / EVENTS_NAME
        self._latest: dict[str, tuple[int, float, int]] = {}  # each metric's step, sum and count
        self._unwritten = io.BytesIO()  # it outlasts a write that fails
        self.needs_earlier_points = not (self._path.exists() and self._path.stat().st_size)
        if self.needs_earlier_points:
            self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def log(self, points: Sequence[Point]) -> None:
        means: dict[int, dict[str, float]] = {}
        for name, step, value in points:
            latest_step, total, count = self._latest.get(name, (step, 0.0, 0))
            total, count = (total + value, count + 1) if latest_step == step else (value, 1)
            self._latest[name] = step, total, count
            means.setdefault(step, {})[name] = total / count
        for step, values in means.items():
            event = Event(wall_time=time.time(), step=step)
            for name, mean in values.items():
                event.summary.value.add(tag=name, simple_value=mean)
            self._add(event)
        with self._path.open("ab") as file:
            file.write(self._unwritten.getvalue())
        self._unwritten = io.BytesIO()

    def _add(self, event: Event) -> None:
        RecordWriter(self._unwritten).write(event.SerializeToString())
