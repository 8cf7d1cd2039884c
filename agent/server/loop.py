"""The server's round: take the requests that are waiting, run the network once, and answer."""

from collections.abc import Callable
from pathlib import Path

from glueq.agent.compute import Compute
from glueq.agent.networks.user_network import ModuleMaker
from glueq.agent.playing.stored import compute_for_playing, open_player
from glueq.agent.server.served import Loaded, ServedPolicy
from glueq.agent.server.settings import ServerSettings
from glueq.agent.server.successors import Successors
from glueq.agent.settings import ComputeSettings
from glueq.glue.native.calls import Failure
from glueq.glue.native.policy_hub import PolicyHub
from glueq.glue.native.sockets import Socket
from glueq.glue.stopping import StopRequest
from glueq.storage.network_file import NetworkFile


class Server:
    """`read` gives the network that is at `path` now."""

    def __init__(
        self,
        path: Path,
        read: Callable[[], NetworkFile],
        network_module: str,
        settings: ServerSettings,
        hardware: ComputeSettings,
        notice: Callable[[str], None],
    ) -> None:
        self._path, self._settings, self._notice = path, settings, notice
        self._compute: Compute | None = None  # the first network decides it
        maker = ModuleMaker.load(network_module)

        def load() -> Loaded:
            stored = read()
            if self._compute is None:
                self._compute, notices = compute_for_playing(hardware, stored)
                for text in notices:
                    notice(text)
            return Loaded(stored, open_player(stored, self._compute, settings.seed, maker))

        self._successors = Successors(path, load, notice)
        self.policy = ServedPolicy(self._successors.first, settings.test_epsilon)

    def run(self, socket: Socket, stop: StopRequest) -> None:
        """Serve until asked to stop."""
        policy, settings = self.policy, self._settings
        hub = PolicyHub(socket, policy, settings.max_clients, settings.idle_seconds, self._notice)
        assert self._compute is not None
        with self._compute.applied(), self._successors as successors:
            while not stop.signal_name:
                requests = hub.gather()
                if successor := successors.take():
                    policy.replace(successor)
                    step = successor.stored.step
                    self._notice(
                        f"now serving the new {self._path}"
                        + (f", of step {step:,}" if step else "")
                    )
                for client, outcome in policy.play(requests):
                    if isinstance(outcome, Failure):
                        hub.refuse(client, outcome)
                    else:
                        hub.answer(client, outcome)
        hub.close()
