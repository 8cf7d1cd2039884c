"""The Q-network for a task, and whether its replay buffer fits into memory. It needs no torch."""

from glueq.agent.dqn.config import CategoricalHead, DqnSettings, QuantileHead, SarsaSettings
from glueq.agent.networks.layouts import plan_architecture
from glueq.agent.replay.memory import replay_budget
from glueq.glue.messages import Task
from glueq.glue.spaces import NumberedActions
from glueq.storage.architecture import Architecture, Support


def plan(task: Task, settings: DqnSettings | SarsaSettings) -> Architecture:
    """Return the Q-network of a new run."""
    network, head, support = settings.network, settings.head, None
    if isinstance(head, CategoricalHead):
        support = Support(head.atoms, head.value_min, head.value_max, head.atom_spacing)
    return plan_architecture(
        task.observations,
        NumberedActions(task.actions).count,
        network,
        dueling=network.dueling,
        action_input=network.action_input,
        noisy=bool(network.noisy),
        support=support,
        quantiles=head.quantiles if isinstance(head, QuantileHead) else 0,
    )


def check_memory(architecture: Architecture, settings: DqnSettings) -> None:
    """Refuse a replay buffer that the free memory cannot hold."""
    replay_budget(architecture, settings.replay, continuous_actions=False)
