"""`glueq.PolicyClient`. It imports no torch, and ZeroMQ only when one is made."""

import operator
import os
from typing import TYPE_CHECKING, Any, Self

from glueq.common.errors import BadInputError

if TYPE_CHECKING:
    from glueq.glue.zmq.policy_connection import Connection


class PolicyClient:
    """Plays one episode at a time with the network that `glueq serve` holds at `address`.

    `keys` is a folder from `glueq keys`. Where the server explores, this client draws what the
    environment numbered `copy` draws in `glueq eval`. A server that is gone, full, or silent for
    `timeout_seconds` raises ConnectionError. Give each thread and process a client of its own.

    After that error the frame history is lost; `reset()`, and the next `act` connects again. An
    observation or mask that does not fit raises ValueError and leaves the history as it was. A
    wrong address or wrong keys raise ValueError too.

    A client may start up to `timeout_seconds` before its server. It notices a dead server at once,
    and a vanished host after about 10 seconds. It uses the key pair named `client`, or the only one
    in `keys`. Give clients different values of `copy` if they should explore differently. A screen
    that is already grey and 84×84 takes a fourteenth of the bytes.
    """

    def __init__(
        self,
        address: str,
        *,
        keys: str | os.PathLike[str] = "",
        copy: int = 0,
        timeout_seconds: float = 30.0,
    ) -> None:
        from glueq.glue.zmq.protocol import MAX_COPY
        from glueq.storage.files import with_home

        if not 0 <= operator.index(copy) <= MAX_COPY:
            raise BadInputError(f"copy must be from 0 to {MAX_COPY:,}, not {copy}")
        if not timeout_seconds > 0:
            raise BadInputError(f"timeout_seconds must be above 0, not {timeout_seconds}")
        self._terms = address.strip(), with_home(keys), int(copy), timeout_seconds
        self._connection = self._connect()
        self._starts = True

    def reset(self) -> None:
        """Forget the episode so far. Call this when an episode begins."""
        self._starts = True

    def act(self, observation: Any, action_mask: Any = None, *, reward: Any = None) -> Any:
        """The action for a raw observation; for Atari, an RGB or grey screen of any size.

        An Atari action is an index into the action set that the network was trained with.
        A recurrent network needs the `reward` that came with the observation, except at a start.
        """
        from glueq.glue.messages import checked_reward

        reward = checked_reward(reward)
        if self._starts and self._connection.has_ended():  # a new episode needs no history
            self._connection.close()
            self._connection = self._connect()
        elif not self._connection.is_open:
            raise ConnectionError(
                "the connection has ended, and the episode's history with it; reset() starts anew"
            )
        action = self._connection.act(observation, self._starts, action_mask, reward)
        self._starts = False
        return action

    def close(self) -> None:
        """Leave the server, which then frees this client's history."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> "Connection":
        from glueq.glue.zmq.policy_connection import Connection

        return Connection(*self._terms)
