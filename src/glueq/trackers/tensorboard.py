"""A run's metrics as one TensorBoard file, which a resume cuts back like any other log."""

import io
import itertools
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore

from glueq.storage.logs import LogFile
from glueq.storage.run_folder import EVENTS_NAME
from glueq.trackers.tracker import Point, Tracker


class TensorBoard(Tracker):
    """Appends each metric to the run folder's event file."""

    title = "TensorBoard"

    def log(self, points: Sequence[Point]) -> None:
        file, records, now = LogFile(self.run.folder / EVENTS_NAME), io.BytesIO(), time.time()
        writer = RecordWriter(records)
        if not file.size_bytes:
            writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        for step, group in itertools.groupby(points, lambda point: point.step):
            event = Event(wall_time=now, step=step)
            for point in group:
                event.summary.value.add(tag=point.name, simple_value=point.value)
            writer.write(event.SerializeToString())
        file.append(records.getvalue())
