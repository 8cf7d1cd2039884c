"""Where the other learners' processes come from: the agent starts them, or torchrun has."""

import contextlib
import dataclasses
import subprocess
import sys
from collections.abc import Mapping

from glueq.agent.team.meeting import Place
from glueq.storage.temporary import temporary_folder


@dataclasses.dataclass
class Crew:
    """Processes that someone else watches over and ends."""

    place: Place

    def deaths(self) -> dict[int, str]:
        """What became of each learner that is known not to be running."""
        return {}

    def dismiss(self) -> None:
        pass


class OwnCrew(Crew):
    """Each child's standard input is a pipe whose end tells it that the agent died."""

    def __init__(self, size: int, code: Mapping[str, str]) -> None:
        self._resources = contextlib.ExitStack()
        self._folder = self._resources.enter_context(temporary_folder())
        super().__init__(Place.in_folder(self._folder, size))
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        program = [sys.executable, "-P", "-u", "-m", "glueq.agent.team", str(self._folder)]
        try:
            for rank in range(1, size):
                self._processes[rank] = subprocess.Popen(
                    [*program, str(size), str(rank), code["loss"], code["network_module"]],
                    stdin=subprocess.PIPE,
                    process_group=0,  # Ctrl-C is for the experiment, which saves first
                )
        except BaseException:
            self.dismiss()
            raise

    def deaths(self) -> dict[int, str]:
        return {
            rank: "its process "
            + (f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")
            for rank, process in self._processes.items()
            if (status := process.poll()) is not None
        }

    def dismiss(self) -> None:
        for process in self._processes.values():
            with process:
                process.kill()
        self._resources.close()
