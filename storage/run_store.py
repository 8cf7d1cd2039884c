"""What a run records. This class keeps it in memory, and `RunFolder` on disk."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from glueq.storage import logs
from glueq.storage.checkpoints import CheckpointStore
from glueq.storage.logs import CsvLog
from glueq.storage.network_file import NetworkFile


class RunStore:
    path: Path | None = None
    checkpoints: CheckpointStore | None = None

    def __init__(self) -> None:
        self.record: dict[str, Any] = {}
        self.unwritten_network: NetworkFile | None = None  # the best, where no file holds it
        self.logs: dict[str, CsvLog] = {}
        self.results = self._add_log("results.csv", logs.EpochRow._fields)
        self.learning = self._add_log("learning.csv", logs.EpisodeRow._fields)
        self.info = self._add_log("info.csv", logs.InfoRow._fields)
        self.metrics = self._add_log("metrics.csv", logs.MetricRow._fields)
        self.actions = self._add_log("actions.csv", ())

    def close(self) -> None:
        pass

    def write_record(self, facts: Mapping[str, Any]) -> None:
        self.record = dict(facts)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        pass

    def write_epoch_network(self, epoch: int, network: NetworkFile) -> None:
        pass

    def write_best_network(self, network: NetworkFile) -> None:
        self.unwritten_network = network

    def replace_lost_files(self) -> None:
        """Write again any file that a resume needs beside the checkpoint, if it has vanished."""

    def sync_logs(self) -> dict[str, Any]:
        """Put the logs on disk, and say how far each has got."""
        return {}

    def rewind_logs(self, marks: Mapping[str, Any]) -> None:
        pass

    def _add_log(self, name: str, columns: Sequence[str]) -> CsvLog:
        file = logs.LogFile(self.path / name) if self.path else logs.LogInMemory()
        self.logs[name] = CsvLog(file, columns)
        return self.logs[name]
