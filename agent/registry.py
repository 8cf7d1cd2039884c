"""The built-in agents: what each one needs, reads and takes. `--help` loads this module, so
it imports no torch, and NumPy only where it looks at spaces.

A new agent is a folder with its implementation, and an entry in `AGENTS`.
"""

from __future__ import annotations

import dataclasses
import importlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from glueq.agent import config as shared
from glueq.agent.ddpg.config import DdpgSettings
from glueq.agent.ppo.config import PpoSettings
from glueq.agent.tabular.config import TabularSettings
from glueq.common.errors import BadInputError
from glueq.common.settings import Settings, flag

if TYPE_CHECKING:
    from glueq.glue.messages import Task
    from glueq.glue.spaces import Space
    from glueq.storage.network_file import NetworkFile

AUTO = "auto"
DEFAULT = "dqn"


@dataclasses.dataclass(frozen=True)
class AgentEntry:
    """One built-in agent. Code is named as `module:name` under `glueq.agent`, and imported late."""

    implementation: str  # its `BuiltInAgent`
    family: str  # the `agent` of its network files. One family shares those, and its presets
    presets: tuple[str, str, str]  # for Atari, for other images, and for everything else
    shared_settings: Collection[str] = ()  # those of `agent/config.py` that it reads
    own_settings: type[Settings] | None = None
    user_parts: Collection[str] = ()  # those of `PARTS` that it takes
    unmet_need: Callable[[Task], str] = lambda task: ""  # what it needs of the spaces, and lacks
    plan: str = ""  # (task, settings) -> its network's `Architecture`; raises as its init would
    open_player: str = ""  # plays a network file of its family
    settings_of_file: Callable[[NetworkFile], dict[str, Any]] = lambda stored: {}
    shape_settings: Collection[str] = ()  # those of its own that a network file fixes
    is_tabular: bool = False  # its file holds a table, with a final and a behaviour policy
    has_traces: bool = False  # so that it takes a `trace_decay` above 0
    continuous_actions: bool = False  # in its replay buffer
    queues_updates: bool = False
    shares_batches: bool = False  # among several learners

    @property
    def settings(self) -> set[str]:
        own = self.own_settings.__struct_fields__ if self.own_settings else ()
        return {*self.shared_settings, *own}

    @property
    def has_replay_buffer(self) -> bool:
        return "max_history" in self.shared_settings

    @property
    def has_batch_size(self) -> bool:
        """Otherwise each vector step is a batch."""
        return "batch_size" in self.shared_settings


def _discrete(space: Space, what: str) -> str:
    from glueq.glue.spaces import MAX_ACTIONS, Box, leaves

    counts: list[int] = []
    for leaf in leaves(space).values():
        if isinstance(leaf, Box):
            return f"discrete {what}"
        counts += leaf.counts
    if not counts or not 1 <= math.prod(counts) <= MAX_ACTIONS:
        return f"discrete {what} with 1 to {MAX_ACTIONS:,} combinations"
    return ""


def _discrete_actions(task: Task) -> str:
    return _discrete(task.actions, "actions")


def _policy_actions(task: Task) -> str:
    from glueq.storage import action_layout

    return action_layout.misfit(task.actions)


def _bounded_actions(task: Task) -> str:
    from glueq.storage import action_layout

    if need := action_layout.misfit(task.actions):
        return need
    layout = action_layout.ActionLayout(task.actions)
    return "real actions with bounds" if layout.counts or not layout.is_bounded.all() else ""


def _fields(*groups: type[Settings]) -> set[str]:
    return {name for group in groups for name in group.__struct_fields__}


# The hardware's and the parts' settings are in none of these, so they go with any agent.
_OF_Q_LEARNING = _fields(*shared.GROUPS) - _fields(shared.ComputeSettings, shared.PartSettings)
_OF_NETWORKS = {
    *("network_type", "layer", "phi_length", "normalise_observations", "keep_colour"),
    *("preprocessing_version", "update_rule", "learning_rate", "learning_rate_schedule"),
    *("rms_decay", "rms_epsilon", "adam_epsilon", "momentum", "batch_size"),
    *("clip_gradient_norm", "clip_gradient_value", "weight_decay", "subtract_background"),
    *("discount", "rewards", "death_ends_episode", "test_epsilon"),
}
_OF_REPLAY = {
    *("n_step", "update_frequency", "updates_per_training", "target_tau", "compress_replay"),
    *("replay", "max_history", "replay_start_size"),
    *("priority_exponent", "importance_exponent", "importance_schedule"),
}
_OF_SARSA = {
    *("dueling", "action_input", "noisy", "transfer_layers", "freeze_transferred"),
    *("rotate_kernels", "trace_decay", "batch_accumulator", "clip_delta", "l1", "l2"),
    *("average_steps", "freeze_interval", "freeze_episodes", "target_tau"),
    *_fields(shared.ExplorationSettings),
}

AGENTS = {
    "dqn": AgentEntry(
        "dqn.agent:QAgent",
        family="dqn",
        presets=("fast", "pictures", "vectors"),
        shared_settings=_OF_Q_LEARNING,
        user_parts=shared.PARTS,
        unmet_need=_discrete_actions,
        plan="sizing:plan_q_learning",
        open_player="dqn.agent:open_player",
        queues_updates=True,
        shares_batches=True,
    ),
    "sarsa": AgentEntry(
        "dqn.sarsa:SarsaAgent",
        family="dqn",
        presets=("sarsa_pictures", "sarsa_pictures", "sarsa"),
        shared_settings=(_OF_NETWORKS | _OF_SARSA) - {"batch_size"},
        user_parts=("encoder", "network_module", "augmentation", "update_rule"),
        unmet_need=_discrete_actions,
        plan="sizing:plan_q_learning",
        has_traces=True,
    ),
    "ppo": AgentEntry(
        "ppo.agent:PpoAgent",
        family="ppo",
        presets=("ppo_pictures", "ppo_pictures", "ppo"),
        shared_settings=_OF_NETWORKS,
        own_settings=PpoSettings,
        user_parts=("encoder", "update_rule"),
        unmet_need=_policy_actions,
        plan="ppo.sizing:plan",
        open_player="ppo.policy:open_player",
        shares_batches=True,
    ),
    "ddpg": AgentEntry(
        "ddpg.agent:DdpgAgent",
        family="ddpg",
        presets=("ddpg_pictures", "ddpg_pictures", "ddpg"),
        shared_settings=_OF_NETWORKS | _OF_REPLAY,
        own_settings=DdpgSettings,
        user_parts=("encoder", "update_rule"),
        unmet_need=_bounded_actions,
        plan="sizing:plan_actor_with_replay",
        open_player="ddpg.policy:open_player",
        settings_of_file=lambda stored: {"twin_critics": stored.critics > 1},
        shape_settings=("twin_critics",),
        continuous_actions=True,
    ),
    "tabular": AgentEntry(
        "tabular.agent:TabularAgent",
        family="tabular",
        presets=("tabular",) * 3,
        shared_settings=("discount", "learning_rate", "epsilon_start", "test_epsilon"),
        own_settings=TabularSettings,
        unmet_need=lambda task: (
            _discrete_actions(task) or _discrete(task.observations, "observations")
        ),
        open_player="tabular.controller:open_player",
        settings_of_file=lambda stored: {"memory_length": stored.architecture.history_frames - 1},
        shape_settings=("memory_length",),
        is_tabular=True,
    ),
    "random": AgentEntry(
        "random_agent:RandomAgent", family="dqn", presets=("fast", "pictures", "vectors")
    ),
}

OWN_GROUPS = tuple(entry.own_settings for entry in AGENTS.values() if entry.own_settings)


def entry_of(agent: str) -> AgentEntry:
    """A user's own agent counts as Q-learning, whose presets and files it may use."""
    return AGENTS.get(agent, AGENTS[DEFAULT])


def load(place: str) -> Any:
    """The code that an entry names."""
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(f"glueq.agent.{module}"), name)


def has_image(task: Task) -> bool:
    """Whether any part of the observation is an image."""
    from glueq.glue.spaces import as_image, leaves

    return task.kind == "atari" or any(map(as_image, leaves(task.observations).values()))


def suitable_agent(task: Task) -> str:
    """What `--agent auto` picks."""
    if not _unmet_need(DEFAULT, task):
        return DEFAULT
    return "ppo" if _unmet_need("ddpg", task) or has_image(task) else "ddpg"


def suitable_preset(agent: str, task: Task) -> str:
    """What `--preset auto` picks."""
    return entry_of(agent).presets[0 if task.kind == "atari" else 1 if has_image(task) else 2]


def likely_preset(agent: str, is_atari: bool) -> str:
    """The best guess at `suitable_preset` before the environment has described itself."""
    return entry_of(agent).presets[0 if is_atari else 2]


def softmax_beta(settings: Mapping[str, Any]) -> float | None:
    """The β with which a table plays under those settings, or None where it plays greedily."""
    return TabularSettings.take_from(settings).test_beta


def check_suits(agent: str, task: Task) -> None:
    """Refuse spaces that the agent cannot handle, and name an agent that can."""
    from glueq.glue.spaces import describe

    if need := _unmet_need(agent, task):
        other = suitable_agent(task)
        advice = f"use --agent {other}"
        if _unmet_need(other, task):
            advice = "make the space smaller (--wrapper)"
        raise BadInputError(
            f"--agent {agent} needs {need}, but {task.name} has observations "
            f"{describe(task.observations)} and actions {describe(task.actions)}; {advice}"
        )


def ignored_settings(agent: str) -> set[str]:
    """Those that another agent reads, and this one does not."""
    return set().union(*(each.settings for each in AGENTS.values())) - entry_of(agent).settings


def refuse_ignored(agent: str, given: Mapping[str, Any], task: Task) -> None:
    """Refuse a setting that the user gave and the agent would not read."""
    ignored = ignored_settings(agent)
    refused = [name for name in given if name in ignored]
    if "transfer_layers" in ignored and given.get("transfer_from"):
        refused.insert(0, "transfer_from")
    if refused:
        readers = [name for name, each in AGENTS.items() if refused[0] in each.settings]
        chosen = "" if given.get("agent") == agent else f", which was chosen for {task.name}"
        raise BadInputError(
            f"{flag(refused[0])} means nothing to --agent {agent}{chosen}; "
            f"it is a setting of {' and '.join(readers or [DEFAULT])}"
        )


def _unmet_need(agent: str, task: Task) -> str:
    from glueq.glue.spaces import UNDECLARED

    # With undeclared actions, the environment's init will say what is wrong with its task spec.
    return "" if task.actions == UNDECLARED else AGENTS[agent].unmet_need(task)
