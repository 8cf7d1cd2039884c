"""The network that an agent plans for a task, and whether it all fits into memory.

It needs no torch, so `glueq check-env` judges a task by the same code as the agents do.
"""

import math
from collections.abc import Mapping
from typing import Any

from glueq.agent import resources
from glueq.agent.networks.layouts import plan_architecture
from glueq.agent.networks.listed_layers import read_layers
from glueq.agent.ppo.settings import PpoSettings
from glueq.agent.replay.memory import replay_budget
from glueq.agent.settings import NetworkSettings, ReplaySettings
from glueq.glue.actions import NumberedActions
from glueq.glue.errors import BadInputError
from glueq.glue.messages import Task
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import DDPG, PPO, actor_outputs
from glueq.storage.architecture import Architecture

_COPIES_OF_A_ROLLOUT = 4  # as it is joined, laid out for the network, and sampled


def judge(task: Task, settings: Mapping[str, Any]) -> Architecture:
    """The network of a new Q-learning, PPO or DDPG run. Raises what that agent's init would."""
    agent, shape = settings["agent"], NetworkSettings.take_from(settings)
    if agent in (PPO, DDPG):
        architecture, _ = plan_actor(agent, task, shape, critics=1)
    else:
        actions = NumberedActions(task.actions).count
        architecture = plan_architecture(task.observations, actions, shape)
    if agent == PPO:
        check_rollout_fits(architecture, PpoSettings.take_from(settings).rollout_steps)
    else:
        replay_budget(architecture, ReplaySettings.take_from(settings), agent == DDPG)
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


def check_rollout_fits(architecture: Architecture, steps: int) -> None:
    frame_bytes = sum(
        math.prod(branch.frame_shape) * branch.frame_dtype.itemsize
        for branch in architecture.branches
    )
    record_bytes = architecture.history_frames * frame_bytes + 4 * architecture.actions
    needed, free = _COPIES_OF_A_ROLLOUT * steps * record_bytes, resources.available_memory_bytes()
    if needed > free:
        raise BadInputError(
            f"--rollout-steps {steps} needs {needed / 1e9:,.2f} GB, but only "
            f"{free / 1e9:,.2f} GB of memory is free"
        )
