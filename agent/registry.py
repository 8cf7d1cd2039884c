"""The built-in agents.

It needs no torch, so `glueq check-env` judges a task by the same code as the agents do.
"""

import functools
import importlib
import math
from collections.abc import Mapping
from typing import Any

from glueq.agent import config as shared
from glueq.agent import resources
from glueq.agent.config import NetworkSettings, ReplaySettings
from glueq.agent.ddpg.config import DdpgSettings
from glueq.agent.networks.layouts import plan_architecture
from glueq.agent.networks.listed_layers import read_layers
from glueq.agent.ppo.config import PpoSettings
from glueq.agent.replay.memory import replay_budget
from glueq.agent.tabular.config import TabularSettings
from glueq.glue.actions import MAX_ACTIONS, NumberedActions
from glueq.glue.errors import BadInputError
from glueq.glue.messages import (
    AgentCalls,
    AgentDescription,
    AgentReport,
    AgentSetup,
    Choices,
    Chunk,
    ReplayColumns,
    ReplayQuery,
    Restored,
    Snapshot,
    State,
    Task,
)
from glueq.glue.pictures import as_image
from glueq.glue.roles import BatchAgent
from glueq.glue.settings import flag
from glueq.glue.spaces import UNDECLARED, Box, Space, describe, leaves
from glueq.options import names_in
from glueq.storage import action_layout
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import DDPG, PPO, TABULAR, actor_outputs
from glueq.storage.architecture import Architecture

AUTO = "auto"

# Each is imported only when it is asked for, since not all need torch.
BUILT_IN = {
    "dqn": "agents.q_learning:QAgent",
    "sarsa": "agents.sarsa:SarsaAgent",
    "ppo": "ppo.agent:PpoAgent",
    "ddpg": "ddpg.agent:DdpgAgent",
    "tabular": "tabular.agent:TabularAgent",
    "random": "agents.random_play:RandomAgent",
}


def make_built_in(name: str, own_parts: Mapping[str, Any]) -> BatchAgent:
    """`own_parts` has the user's `loss` and `network_module`, if any."""
    if name == AUTO:
        return ChosenLater(own_parts)
    if name not in BUILT_IN:
        names = ", ".join([AUTO, *BUILT_IN])
        raise BadInputError(
            f"--agent takes {names}, classic, file.py:Name or module:Name, not {name}"
        )
    for part in own_parts:
        if name != "dqn" and (name, part) != ("sarsa", "network_module"):
            raise BadInputError(f"{flag(part)} and --agent {name} cannot combine")
    module, _, kind = BUILT_IN[name].partition(":")
    return getattr(importlib.import_module(f"glueq.agent.{module}"), kind)(**own_parts)


class ChosenLater(BatchAgent):
    """Its process starts before the spaces are known, so it becomes the agent that init names."""

    def __init__(self, own_parts: Mapping[str, Any]) -> None:
        self._own_parts = own_parts

    @functools.cached_property
    def _agent(self) -> BatchAgent:
        return make_built_in("dqn", self._own_parts)

    def work_ahead(self) -> None:
        self._agent.work_ahead()  # torch loads while the environment does

    def describe(self) -> AgentDescription:
        return AgentDescription(AUTO)

    def init(self, setup: AgentSetup) -> AgentReport:
        name = setup.settings.get("agent", AUTO)
        name = name if name in BUILT_IN else "dqn"
        if name != self._agent.describe().name:
            self._agent.cleanup()
            self._agent = make_built_in(name, self._own_parts)
        return self._agent.init(setup)

    def step(self, batch: AgentCalls) -> Choices:
        return self._agent.step(batch)

    def catch_up(self) -> None:
        self._agent.catch_up()

    def message(self, text: str) -> str:
        return self._agent.message(text)

    def metrics(self) -> dict[str, float]:
        return self._agent.metrics()

    def network(self) -> State | None:
        return self._agent.network()

    def sample_replay(self, query: ReplayQuery) -> ReplayColumns | None:
        return self._agent.sample_replay(query)

    def cleanup(self) -> None:
        self._agent.cleanup()

    def save(self) -> Snapshot:
        return self._agent.save()

    def save_chunk(self, name: str) -> State:
        return self._agent.save_chunk(name)

    def restore(self, state: State) -> Restored:
        return self._agent.restore(state)

    def restore_chunk(self, chunk: Chunk) -> None:
        self._agent.restore_chunk(chunk)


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
