"""A run's metrics as one TensorBoard file, which a resume cuts back like any other log."""

import io
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore

from glueq.storage.logs import LogFile
from glueq.storage.run_metrics import metrics_in


def append_events(file: LogFile, log_name: str, rows: Iterable[Mapping[str, Any]]) -> None:
    records = io.BytesIO()
    writer, now = RecordWriter(records), time.time()
    if not file.size_bytes:
        writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for row in rows:
        event = Event(wall_time=now, step=row["step"])
        for phase, name, value in metrics_in(log_name, row):
            event.summary.value.add(tag=f"{phase}/{name}", simple_value=value)
        writer.write(event.SerializeToString())
    file.append(records.getvalue())
