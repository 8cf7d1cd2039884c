"""DDPG's actor for a task, and whether its replay buffer fits into memory. It needs no torch."""

from glueq.agent.ddpg.config import DDPG, DdpgSettings
from glueq.agent.networks.layouts import plan_actor
from glueq.agent.replay.memory import frame_fields, replay_budget, transition_bytes
from glueq.glue.messages import Task
from glueq.storage.architecture import Architecture


def plan(task: Task, settings: DdpgSettings) -> Architecture:
    """Return the actor of a new run."""
    return plan_actor(DDPG, task, settings.network)


def check_memory(architecture: Architecture, settings: DdpgSettings) -> None:
    """Refuse a replay buffer that the free memory cannot hold."""
    replay_budget(architecture, settings.replay, continuous_actions=True)


def replay_bytes(architecture: Architecture, settings: DdpgSettings) -> int:
    """The memory that the full replay buffer is expected to take."""
    replay = settings.replay
    fields = frame_fields(architecture, replay)
    return replay.max_history * transition_bytes(fields, replay, architecture.actions)
