"""Making an agent or an environment in this process. Heavy imports happen only here."""

from collections.abc import Mapping, Sequence
from typing import Any

from glueq.agent.config import user_parts_in
from glueq.agent.registry import AUTO, make_built_in
from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.common.user_code import names_code
from glueq.glue.classic.views import CLASSIC
from glueq.glue.roles import BatchAgent, BatchEnvironment

FROZEN = "frozen"
"""The agent that `glueq eval` uses."""


def make_agent(code: Mapping[str, Any]) -> BatchAgent:
    """`code` has the `AGENT_CODE` settings, as SPECs or Python objects, and `agent_arg`."""
    source, arguments = code.get("agent", AUTO), code.get("agent_arg", ())
    own_parts = user_parts_in(code)
    if not isinstance(source, str) or names_code(source):
        from glueq.agent.user_agent import load_agent

        for name in own_parts:
            raise BadInputError(f"{flag(name)} and your own --agent cannot combine")
        return load_agent(source, arguments)
    if arguments:
        raise BadInputError(f"--agent-arg and --agent {source} cannot combine: it is for a SPEC")
    if source == FROZEN:
        from glueq.agent.deploy.stored import FrozenAgent

        return FrozenAgent(own_parts.get("encoder") or own_parts.get("network_module", ""))
    if source == CLASSIC:
        raise _no_process_of_ours("--agent")
    return make_built_in(source, own_parts)


def make_environment(
    source: Any,
    rom: str = "",
    arguments: Sequence[str] = (),
    wrappers: Sequence[Any] = (),
    single_instance: bool = False,
) -> BatchEnvironment:
    if isinstance(source, str) and source == CLASSIC:
        raise _no_process_of_ours("--env")
    if isinstance(source, str) and not source:
        from glueq.environment.atari import Atari

        return Atari(rom)
    from glueq.environment.factory import Factory
    from glueq.environment.gymnasium import UserEnvironment

    return UserEnvironment(Factory(source, arguments, wrappers), single_instance)


def _no_process_of_ours(flag: str) -> BadInputError:
    return BadInputError(
        f"{flag} classic makes glueq train or glueq experiment wait for a classic client; "
        "to be such a client, pass --classic"
    )
