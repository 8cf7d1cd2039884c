"""Connecting an agent to the glue at RLGLUE_HOST and RLGLUE_PORT."""

from typing import Any

from rlglue import _client


def loadAgent(theAgent: Any) -> None:
    """Returns when the glue ends the run."""
    _client.load(theAgent, "agent")


def loadAgentLikeScript() -> None:
    loadAgent(_client.named_on_command_line())
