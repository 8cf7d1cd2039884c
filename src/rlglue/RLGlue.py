"""An experiment's calls. The first one connects, and the run ends with the process."""

import functools
from collections.abc import Sequence
from typing import Any

from glueq.common.stopping import StopRequest
from glueq.glue.classic import connection
from glueq.glue.classic.connection import Connection, dialling_address
from glueq.glue.classic.python_codec import as_text
from glueq.glue.classic.wire import Op
from rlglue.types import (
    Action,
    Observation,
    Observation_action,
    Reward_observation_action_terminal,
)


def RL_init() -> str:
    return _call(Op.RL_INIT)[0]


def RL_start() -> Observation_action:
    observation, action = _call(Op.RL_START)
    return Observation_action(Observation.from_value(observation), Action.from_value(action))


def RL_step() -> Reward_observation_action_terminal:
    terminal, reward, observation, action = _call(Op.RL_STEP)
    return Reward_observation_action_terminal(
        reward, Observation.from_value(observation), Action.from_value(action), terminal
    )


def RL_episode(num_steps: int) -> int:
    """1 if the episode ended, 0 if the limit cut it off. A limit of 0 is none."""
    return _call(Op.RL_EPISODE, min(max(int(num_steps), 0), 2**31 - 1))[0]


def RL_return() -> float:
    return _call(Op.RL_RETURN)[0]


def RL_num_steps() -> int:
    return _call(Op.RL_NUM_STEPS)[0]


def RL_num_episodes() -> int:
    return _call(Op.RL_NUM_EPISODES)[0]


def RL_agent_message(message: str | bytes | None) -> str:
    return _call(Op.RL_AGENT_MESSAGE, as_text(message))[0]


def RL_env_message(message: str | bytes | None) -> str:
    return _call(Op.RL_ENV_MESSAGE, as_text(message))[0]


def RL_cleanup() -> None:
    _call(Op.RL_CLEANUP)


def _call(op: Op, *arguments: Any) -> Sequence[Any]:
    return _connection().call(op, *arguments)


@functools.cache
def _connection() -> Connection:
    return connection.dial(dialling_address(), "experiment", StopRequest())
