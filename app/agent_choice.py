"""Which built-in agent suits a task, and which settings each of them reads."""

import math
from collections.abc import Mapping
from typing import Any

from glueq.agent import settings as shared
from glueq.agent.ddpg.settings import DdpgSettings
from glueq.agent.ppo.settings import PpoSettings
from glueq.agent.tabular.settings import TabularSettings
from glueq.glue.actions import MAX_ACTIONS
from glueq.glue.errors import BadInputError
from glueq.glue.messages import Task
from glueq.glue.pictures import as_image
from glueq.glue.settings import flag
from glueq.glue.spaces import UNDECLARED, Box, Space, describe, leaves
from glueq.options import names_in
from glueq.storage import action_layout
from glueq.storage.agent_arrays import DDPG, PPO, TABULAR

DQN, SARSA, RANDOM = "dqn", "sarsa", "random"

_OF_NETWORKS = (
    *("network_type", "layer", "phi_length", "normalise_observations", "keep_colour"),
    "preprocessing_version",
    *("update_rule", "learning_rate", "learning_rate_schedule", "rms_decay", "rms_epsilon"),
    *("adam_epsilon", "momentum", "batch_size", "clip_gradient_norm", "clip_gradient_value"),
    *("discount", "rewards", "death_ends_episode", "test_epsilon"),
)
_OF_REPLAY = (
    *("n_step", "update_frequency", "updates_per_training", "target_tau", "compress_replay"),
    *("replay", "max_history", "replay_start_size"),
    *("priority_exponent", "importance_exponent", "importance_schedule"),
)
_OF_SARSA = (
    *(
        "dueling",
        "action_input",
        "noisy",
        "transfer_layers",
        "freeze_transferred",
        "rotate_kernels",
    ),
    *("trace_decay", "batch_accumulator", "clip_delta", "l1", "l2", "average_steps"),
    *("freeze_interval", "freeze_episodes", "target_tau", *names_in(shared.ExplorationSettings)),
)
_OF_TABLES = "discount", "learning_rate", "epsilon_start", "test_epsilon"

# Hardware settings are in none of these: they describe the machine, and so go with any agent.
_READS = {
    DQN: {*names_in(*shared.GROUPS)} - {*names_in(shared.ComputeSettings)},
    SARSA: {*_OF_NETWORKS, *_OF_SARSA} - {"batch_size"},
    PPO: {*_OF_NETWORKS, *names_in(PpoSettings)},
    DDPG: {*_OF_NETWORKS, *_OF_REPLAY, *names_in(DdpgSettings)},
    TABULAR: {*_OF_TABLES, *names_in(TabularSettings)},
    RANDOM: set(),
}


def family(agent: str) -> str:
    """Agents of one family share their presets and network files. Users' own count as dqn's."""
    return agent if agent in (PPO, DDPG, TABULAR) else DQN


def has_picture(task: Task) -> bool:
    return task.kind == "atari" or any(map(as_image, leaves(task.observations).values()))


def suitable_agent(task: Task) -> str:
    if not _need(DQN, task):
        return DQN
    return PPO if _need(DDPG, task) or has_picture(task) else DDPG


def check_suits(agent: str, task: Task) -> None:
    if agent != RANDOM and (need := _need(family(agent), task)):
        other = suitable_agent(task)
        advice = (
            "make the space smaller (--wrapper)" if _need(other, task) else f"use --agent {other}"
        )
        raise BadInputError(
            f"--agent {agent} needs {need}, but {task.name} has observations "
            f"{describe(task.observations)} and actions {describe(task.actions)}; {advice}"
        )


def ignored_settings(agent: str) -> set[str]:
    return set().union(*_READS.values()) - _READS.get(agent, _READS[DQN])


def refuse_ignored(agent: str, given: Mapping[str, Any], task: Task) -> None:
    refused = [name for name in given if name in ignored_settings(agent)]
    if (family(agent) != DQN or agent == RANDOM) and given.get("transfer_from"):
        refused.insert(0, "transfer_from")
    if refused:
        readers = [each for each, names in _READS.items() if refused[0] in names] or [DQN]
        chosen = "" if given.get("agent") == agent else f", which was chosen for {task.name}"
        raise BadInputError(
            f"{flag(refused[0])} means nothing to --agent {agent}{chosen}; "
            f"it is a setting of {' and '.join(readers)}"
        )


def _need(agent: str, task: Task) -> str:
    """What the agent needs of the spaces and does not find, if anything."""
    if task.actions == UNDECLARED:
        return ""  # the environment's init will say what is wrong with its task spec
    if agent in (DQN, TABULAR):
        need = _need_to_number(task.actions, "actions")
        return need or (_need_to_number(task.observations, "observations") * (agent == TABULAR))
    if (need := action_layout.misfit(task.actions)) or agent == PPO:
        return need
    layout = action_layout.ActionLayout(task.actions)
    return "real actions with bounds" if layout.counts or not layout.is_bounded.all() else ""


def _need_to_number(space: Space, what: str) -> str:
    counts: list[int] = []
    for leaf in leaves(space).values():
        if isinstance(leaf, Box):
            return f"discrete {what}"
        counts += leaf.counts
    if not counts or not 1 <= math.prod(counts) <= MAX_ACTIONS:
        return f"discrete {what} with 1 to {MAX_ACTIONS:,} combinations"
    return ""
