"""Agents and environments in other processes, as the glue sees them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from glueq.glue.errors import BadInputError
from glueq.glue.messages import (
    AgentCalls,
    AgentDescription,
    AgentReport,
    AgentSetup,
    Choices,
    Chunk,
    EnvironmentCalls,
    EnvironmentSetup,
    Outcomes,
    ReplayColumns,
    ReplayQuery,
    Restored,
    Snapshot,
    State,
    Task,
)
from glueq.glue.native.hub import Hub, Peer
from glueq.glue.native.shares import shares_of
from glueq.glue.roles import BatchAgent, BatchEnvironment
from glueq.glue.wrapper_state import WrapperReport, WrapperUpdate


class RemoteAgent(BatchAgent):
    """`catch_up` is not forwarded: the agent's process does it while the environment steps."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._peer: Peer | None = None

    def describe(self) -> AgentDescription:
        return self._call("describe")

    def init(self, setup: AgentSetup) -> AgentReport:
        return self._call("init", setup)

    def step(self, batch: AgentCalls) -> Choices:
        return self._call("step", batch)

    def message(self, text: str) -> str:
        return self._call("message", text)

    def metrics(self) -> dict[str, float]:
        return self._call("metrics")

    def network(self) -> State | None:
        return self._call("network")

    def sample_replay(self, query: ReplayQuery) -> ReplayColumns | None:
        return self._call("sample_replay", query)

    def cleanup(self) -> None:
        self._call("cleanup")

    def save(self) -> Snapshot:
        return self._call("save")

    def save_chunk(self, name: str) -> State:
        return self._call("save_chunk", name)

    def restore(self, state: State) -> Restored:
        return self._call("restore", state)

    def restore_chunk(self, chunk: Chunk) -> None:
        self._call("restore_chunk", chunk)

    def _call(self, call: str, argument: Any = None) -> Any:
        if self._peer is None:
            (self._peer,) = self._hub.wait_for("agent")
        return self._hub.receive(self._hub.send(self._peer, call, argument))


class RemoteEnvironment(BatchEnvironment):
    """One or more environment processes. Of P processes, number c mod P plays copy c."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._connected: list[Peer] = []

    @property
    def _peers(self) -> list[Peer]:
        self._connected = self._connected or self._hub.wait_for("environment")
        return self._connected

    def describe(self) -> Task:
        return _agreed(self._call_all("describe"))

    def init(self, setup: EnvironmentSetup) -> Task:
        shares = [
            msgspec.structs.replace(setup, copies=[c for c in setup.copies if self._owner(c) == i])
            for i in range(len(self._peers))
        ]
        return _agreed(self._call_each("init", dict(enumerate(shares))))

    def step(self, batch: EnvironmentCalls) -> Outcomes:
        return self.begin_step(batch)()

    def begin_step(self, batch: EnvironmentCalls) -> Callable[[], Outcomes]:
        hub, peers = self._hub, self._peers
        if len(peers) == 1:
            return functools.partial(hub.receive, hub.send(peers[0], "step", batch))
        shares = shares_of(tuple(batch.copies), len(peers))
        sent = [
            hub.send(peers[owner], "step", share)
            for owner, share in zip(shares.owners, shares.deal(batch), strict=True)
        ]
        return lambda: shares.join([hub.receive(each) for each in sent])

    def message(self, text: str) -> str:
        return self._call_all("message", text)[0]

    def render(self, copy: int) -> np.ndarray | None:
        return self._call_each("render", {self._owner(copy): copy})[0]

    def report_wrappers(self, copies: list[int]) -> list[WrapperReport]:
        replies = self._call_each("report_wrappers", self._by_owner(copies))
        return sorted((each for reply in replies for each in reply), key=lambda each: each.copy)

    def update_wrappers(self, update: WrapperUpdate) -> None:
        shares = {
            owner: msgspec.structs.replace(update, copies=copies)
            for owner, copies in self._by_owner(update.copies).items()
        }
        self._call_each("update_wrappers", shares)

    def cleanup(self) -> None:
        self._call_all("cleanup")

    def save(self) -> Snapshot:
        # The state is keyed by copy, so any number of processes can restore it.
        snapshots: list[Snapshot] = self._call_all("save")
        return Snapshot({copy: state for each in snapshots for copy, state in each.state.items()})

    def restore(self, state: State) -> Restored:
        shares = {
            owner: {copy: each for copy, each in state.items() if self._owner(int(copy)) == owner}
            for owner in range(len(self._peers))
        }
        replies: list[Restored] = self._call_each("restore", shares)
        return Restored(
            sorted(copy for reply in replies for copy in reply.restarted_copies),
            list(dict.fromkeys(notice for reply in replies for notice in reply.notices)),
        )

    def _owner(self, copy: int) -> int:
        return copy % len(self._peers)

    def _by_owner(self, copies: list[int]) -> dict[int, list[int]]:
        owners = sorted(set(map(self._owner, copies)))
        return {owner: [c for c in copies if self._owner(c) == owner] for owner in owners}

    def _call_all(self, call: str, argument: Any = None) -> list[Any]:
        return self._call_each(call, dict.fromkeys(range(len(self._peers)), argument))

    def _call_each(self, call: str, arguments: dict[int, Any]) -> list[Any]:
        sent = [self._hub.send(self._peers[owner], call, each) for owner, each in arguments.items()]
        return [self._hub.receive(each) for each in sent]


def _agreed(tasks: Sequence[Task]) -> Task:
    for task in tasks:
        if task != tasks[0]:
            raise BadInputError(
                f"the environment processes disagree: {tasks[0].name or 'Atari'} and "
                f"{task.name or 'Atari'} differ in name or spaces"
            )
    return tasks[0]
