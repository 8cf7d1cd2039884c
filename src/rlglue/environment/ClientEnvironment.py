"""An environment's connection, for programs that choose the address themselves."""

from typing import Any

from rlglue._client import Client


class ClientEnvironment(Client):
    def __init__(self, environment: Any) -> None:
        super().__init__(environment, "environment")
        self.environment = environment

    def runEnvironmentEventLoop(self) -> None:
        self.serve()
