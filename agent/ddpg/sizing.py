"""DDPG's actor for a task, and whether its replay buffer fits into memory. It needs no torch."""

from glueq.agent.ddpg.config import DdpgSettings
from glueq.agent.networks.layouts import plan_actor
from glueq.agent.replay.memory import replay_budget
from glueq.glue.messages import Task
from glueq.storage.action_layout import DDPG
from glueq.storage.architecture import Architecture


def plan(task: Task, settings: DdpgSettings) -> Architecture:
    """Return the actor of a new run."""
    return plan_actor(DDPG, task, settings.network)


def check_memory(architecture: Architecture, settings: DdpgSettings) -> None:
    """Refuse a replay buffer that the free memory cannot hold."""
    replay_budget(architecture, settings.replay, continuous_actions=True)
