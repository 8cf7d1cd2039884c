"""An agent's connection, for programs that choose the address themselves."""

from typing import Any

from rlglue._client import Client


class ClientAgent(Client):
    def __init__(self, agent: Any) -> None:
        super().__init__(agent, "agent")
        self.agent = agent

    def runAgentEventLoop(self) -> None:
        self.serve()
