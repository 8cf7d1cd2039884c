"""Connecting an environment to the glue at RLGLUE_HOST and RLGLUE_PORT."""

from typing import Any

from rlglue import _client


def loadEnvironment(theEnvironment: Any) -> None:
    """Returns when the glue ends the run."""
    _client.load(theEnvironment, "environment")


def loadEnvironmentLikeScript() -> None:
    loadEnvironment(_client.named_on_command_line())
