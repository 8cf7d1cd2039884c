"""glueq's own agents, by name."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from glueq.glue.errors import BadInputError
from glueq.glue.messages import (
    AgentCalls,
    AgentDescription,
    AgentReport,
    AgentSetup,
    Choices,
    Chunk,
    ReplayColumns,
    ReplayQuery,
    Restored,
    Snapshot,
    State,
)
from glueq.glue.roles import BatchAgent
from glueq.glue.settings import flag

AUTO = "auto"

# Each is imported only when it is asked for, since not all need torch.
BUILT_IN = {
    "dqn": "agents.q_learning:QAgent",
    "sarsa": "agents.sarsa:SarsaAgent",
    "ppo": "ppo.agent:PpoAgent",
    "ddpg": "ddpg.agent:DdpgAgent",
    "tabular": "tabular.agent:TabularAgent",
    "random": "agents.random_play:RandomAgent",
}


def make_built_in(name: str, own_parts: Mapping[str, Any]) -> BatchAgent:
    """`own_parts` has the user's `loss` and `network_module`, if any."""
    if name == AUTO:
        return ChosenLater(own_parts)
    if name not in BUILT_IN:
        names = ", ".join([AUTO, *BUILT_IN])
        raise BadInputError(
            f"--agent takes {names}, classic, file.py:Name or module:Name, not {name}"
        )
    for part in own_parts:
        if name != "dqn" and (name, part) != ("sarsa", "network_module"):
            raise BadInputError(f"{flag(part)} and --agent {name} cannot combine")
    module, _, kind = BUILT_IN[name].partition(":")
    return getattr(importlib.import_module(f"glueq.agent.{module}"), kind)(**own_parts)


class ChosenLater(BatchAgent):
    """Its process starts before the spaces are known, so it becomes the agent that init names."""

    def __init__(self, own_parts: Mapping[str, Any]) -> None:
        self._own_parts = own_parts

    @functools.cached_property
    def _agent(self) -> BatchAgent:
        return make_built_in("dqn", self._own_parts)

    def work_ahead(self) -> None:
        self._agent.work_ahead()  # torch loads while the environment does

    def describe(self) -> AgentDescription:
        return AgentDescription(AUTO)

    def init(self, setup: AgentSetup) -> AgentReport:
        name = setup.settings.get("agent", AUTO)
        name = name if name in BUILT_IN else "dqn"
        if name != self._agent.describe().name:
            self._agent.cleanup()
            self._agent = make_built_in(name, self._own_parts)
        return self._agent.init(setup)

    def step(self, batch: AgentCalls) -> Choices:
        return self._agent.step(batch)

    def catch_up(self) -> None:
        self._agent.catch_up()

    def message(self, text: str) -> str:
        return self._agent.message(text)

    def metrics(self) -> dict[str, float]:
        return self._agent.metrics()

    def network(self) -> State | None:
        return self._agent.network()

    def sample_replay(self, query: ReplayQuery) -> ReplayColumns | None:
        return self._agent.sample_replay(query)

    def cleanup(self) -> None:
        self._agent.cleanup()

    def save(self) -> Snapshot:
        return self._agent.save()

    def save_chunk(self, name: str) -> State:
        return self._agent.save_chunk(name)

    def restore(self, state: State) -> Restored:
        return self._agent.restore(state)

    def restore_chunk(self, chunk: Chunk) -> None:
        self._agent.restore_chunk(chunk)
