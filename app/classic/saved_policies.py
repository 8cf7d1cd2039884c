"""The network files that a classic experiment names in `save_policy F` and `load_policy F`."""

import dataclasses
import re
from pathlib import Path

from glueq.common.errors import BadInputError
from glueq.glue.roles import BatchAgent
from glueq.storage.files import WriteError, writing
from glueq.storage.network_file import NetworkFile, read_network, write_network

# What a run may yet write, in any letter case, which some file systems do not tell apart.
_OF_THE_RUN = re.compile(
    r"(?i)network_(file_\d+|best|start)\.pkl|run_\d+|run\.json|config\.toml"
    r"|.*\.(csv|partial)|\.lock|events\..*"
)


@dataclasses.dataclass
class SavedPolicies:
    """A name comes in a message, so it reaches nothing outside `folder`."""

    folder: Path | None

    def save(self, name: str, agent: BatchAgent) -> None:
        path, network = self._path(name), _network_of(agent)
        assert self.folder is not None
        if _OF_THE_RUN.fullmatch(path.relative_to(self.folder.resolve()).parts[0]):
            raise BadInputError(f"{name!r:.100} is a name that the run needs for its own files")
        try:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_network(path, network)
        except WriteError as error:
            raise BadInputError(str(error)) from None

    def read(self, name: str, agent: BatchAgent) -> NetworkFile:
        """A network that the agent can take in place of its own."""
        network, own = read_network(self._path(name)), _network_of(agent)
        if (network.agent, network.architecture) != (own.agent, own.architecture):
            raise BadInputError(f"{name!r:.100} holds a network of another shape than the agent's")
        return network

    def _path(self, name: str) -> Path:
        if self.folder is None:
            raise BadInputError("the run has no folder, since --write is nothing")
        folder = self.folder.resolve()
        is_name = name.isprintable() and len(name.encode()) < 200
        if not is_name or folder not in (path := (folder / name).resolve()).parents:
            raise BadInputError(f"{name!r:.100} is not the name of a file inside {self.folder}")
        return path


def _network_of(agent: BatchAgent) -> NetworkFile:
    if (state := agent.network()) is None:
        raise BadInputError("the agent has no network")
    return NetworkFile.from_state(state)
