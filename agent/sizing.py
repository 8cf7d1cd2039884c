"""The network that an agent plans for a task, and whether its replay buffer fits into memory.

It needs no torch, so `glueq check-env` and sweeps judge a task by the same code as the agents do.
"""

from collections.abc import Mapping
from typing import Any

from glueq.agent.config import AgentConfig, NetworkSettings
from glueq.agent.networks.layouts import plan_architecture
from glueq.agent.networks.listed_layers import read_layers
from glueq.agent.replay.memory import replay_budget
from glueq.common.errors import BadInputError
from glueq.glue.messages import Task
from glueq.glue.spaces import NumberedActions
from glueq.storage.action_layout import PPO, ActionLayout, actor_outputs
from glueq.storage.architecture import Architecture


def plan_q_learning(task: Task, settings: Mapping[str, Any]) -> Architecture:
    """The Q-network of a new run. Raises what the agent's init would."""
    config, actions = AgentConfig.from_settings(settings), NumberedActions(task.actions).count
    architecture = plan_architecture(task.observations, actions, config.network)
    replay_budget(architecture, config.replay, False)
    return architecture


def plan_actor_with_replay(task: Task, settings: Mapping[str, Any]) -> Architecture:
    """The actor of a new run that has a replay buffer. Raises what its init would."""
    config = AgentConfig.from_settings(settings)
    architecture, _ = plan_actor(settings["agent"], task, config.network, critics=1)
    replay_budget(architecture, config.replay, True)
    return architecture


def plan_actor(
    agent: str, task: Task, settings: NetworkSettings, critics: int
) -> tuple[Architecture, int]:
    """Also its critics: PPO has none where there are convolutions, too dear to run twice."""
    bare = plan_architecture(task.observations, 1, settings)
    if bare.dropout or any(layer.l1 or layer.l2 for layer in read_layers(settings.layer)):
        what = "--network-type ram_dropout" if bare.dropout else "l1 or l2 in a --layer"
        raise BadInputError(f"{what} and --agent {agent} cannot combine")
    if agent == PPO and any(branch.convolutions for branch in bare.branches):
        critics = 0
    outputs = actor_outputs(agent, ActionLayout(task.actions), critics)
    return plan_architecture(task.observations, outputs, settings), critics
