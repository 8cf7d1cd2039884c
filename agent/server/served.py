"""The network being served, with each client's history and generator."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from glueq.agent.networks import fit
from glueq.agent.playing.player import Player
from glueq.agent.playing.raw_values import RawValues
from glueq.glue.errors import BadInputError, GlueqError
from glueq.glue.messages import ACTION_MASK, AgentCalls, Call
from glueq.glue.native.calls import VERSION, Failure
from glueq.glue.native.policy_calls import Act, Welcome
from glueq.glue.native.policy_hub import Client
from glueq.glue.spaces import Row, stack_rows
from glueq.storage.network_file import NetworkFile


@dataclasses.dataclass(frozen=True)
class Loaded:
    stored: NetworkFile
    player: Player


class _Checked(NamedTuple):
    client: Client
    call: Call
    observation: Row
    mask: np.ndarray | None


class ServedPolicy:
    def __init__(self, loaded: Loaded, epsilon: float) -> None:
        stored = loaded.stored
        self._player, self._epsilon = loaded.player, epsilon
        self._values = RawValues(stored)
        atari = (stored.task.action_codes, stored.task.applied) if stored.task else ((), None)
        spaces = fit.raw_observation_space(stored), fit.action_space(stored)
        self.welcome = Welcome(VERSION, *spaces, *atari)

    def join(self, client: int, copy: int) -> None:
        self._player.draw_as(client, copy)

    def leave(self, client: int) -> None:
        self._player.forget(client)

    def replace(self, successor: Loaded) -> None:
        """Clients go on in mid-episode, so it must read the same frames."""
        successor.player.set_state(self._player.get_state())
        self._player, self._values = successor.player, RawValues(successor.stored)

    def play(self, requests: Sequence[tuple[Client, Act]]) -> Iterator[tuple[Client, Any]]:
        """For each client, its action or a `Failure`. A refused request changes no history."""
        plain: list[_Checked] = []
        masked: list[_Checked] = []  # apart, since a mask changes how PPO draws its random actions
        for client, request in requests:
            try:
                checked = self._checked(client, request)
            except Exception as error:  # whatever one client sent must not stop the others
                reason = str(error if isinstance(error, GlueqError) else _unusable(error))
                yield client, Failure("bad_input", reason)
            else:
                (plain if checked.mask is None else masked).append(checked)
        for rows in filter(None, (plain, masked)):
            yield from zip((row.client for row in rows), self._forward(rows), strict=True)

    def _checked(self, client: Client, request: Act) -> _Checked:
        observation, mask = self._values.observation(request.observation), None
        if request.action_mask is not None:
            mask = self._values.mask(request.action_mask)
            if not mask.any():
                raise BadInputError("the action mask allows no action")
        return _Checked(client, Call.START if request.start else Call.STEP, observation, mask)

    def _forward(self, rows: Sequence[_Checked]) -> list[Any]:
        masks = [row.mask for row in rows if row.mask is not None]
        batch = AgentCalls(
            [row.client.number for row in rows],
            [row.call for row in rows],
            stack_rows([row.observation for row in rows]),
            [0.0] * len(rows),
            [False] * len(rows),
            {ACTION_MASK: np.array(masks)} if masks else {},
        )
        try:
            actions = self._player.play(batch, self._epsilon).actions
        except GlueqError as error:  # a user's module may raise
            return [Failure.of(error, "server")] * len(rows)
        return [self._values.action(actions, row) for row in range(len(rows))]


def _unusable(error: Exception) -> str:
    return f"the observation or the action mask is unusable: {' '.join(str(error).split()):.200}"
