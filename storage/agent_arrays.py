"""The arrays in the network files of the agents that are not Q-networks."""

import math

import msgspec

from glueq.storage.action_layout import ActionLayout
from glueq.storage.architecture import ACTION_LEAF, Architecture, Branch

PPO, DDPG, TABULAR = "ppo", "ddpg", "tabular"

LOG_DEVIATION = "log_deviation"
TABLE = "table"
MAX_TABLE_ENTRIES = 2**24

Shapes = dict[str, tuple[int, ...]]


def critic_prefix(index: int) -> str:
    return f"critic{index + 1}."


def actor_outputs(agent: str, layout: ActionLayout, critics: int) -> int:
    """Where PPO has no critic apart, the state's value is its actor's last output."""
    return layout.logits + layout.reals + (agent == PPO and not critics)


def critic_architecture(agent: str, actor: Architecture) -> Architecture:
    """The actor's layers with one output. DDPG's reads the action too, as a last branch."""
    action = Branch(ACTION_LEAF, "vector", (actor.actions,), stacked=False)
    branches = (*actor.branches, action) if agent == DDPG else actor.branches
    return msgspec.structs.replace(actor, branches=branches, actions=1)


def actor_critic_shapes(
    agent: str, actor: Architecture, layout: ActionLayout, critics: int
) -> Shapes:
    shapes = actor.weight_shapes()
    for index in range(critics):
        own = critic_architecture(agent, actor).weight_shapes()
        shapes |= {critic_prefix(index) + name: shape for name, shape in own.items()}
    if agent == PPO and layout.reals:
        shapes[LOG_DEVIATION] = (layout.reals,)
    return shapes


def table_shape(architecture: Architecture) -> tuple[int, int, int]:
    """Memories × observations × actions. Each place in a memory is blank or an observation."""
    observations = math.prod(count for branch in architecture.branches for count in branch.counts)
    memories = (observations + 1) ** (architecture.history_frames - 1)
    return memories, observations, architecture.actions
