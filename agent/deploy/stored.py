"""Playing a network file of any agent, without learning."""

import contextlib
from typing import Any

import msgspec
import numpy as np
import torch

from glueq.agent.compute import Compute, choose_compute, choose_device
from glueq.agent.config import ComputeSettings, ExplorationSettings
from glueq.agent.ddpg.policy import DeterministicPolicy
from glueq.agent.networks import compatibility
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.networks.network import Network
from glueq.agent.parts import ModuleMaker, build_network
from glueq.agent.player import BatchPolicy, GreedyPolicy, NetworkPlayer, Player
from glueq.agent.ppo.policy import LikeliestPolicy
from glueq.agent.tabular.config import TabularSettings
from glueq.agent.tabular.controller import Controller
from glueq.agent.torch_defaults import under_torch_defaults
from glueq.glue.errors import BadInputError
from glueq.glue.messages import AgentCalls, AgentDescription, AgentReport, AgentSetup, Choices, Task
from glueq.glue.roles import BatchAgent
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import DDPG, PPO, TABLE, TABULAR
from glueq.storage.architecture import LARGE_NETWORK_MULTIPLICATIONS
from glueq.storage.network_file import NetworkFile


def device_for_playing(name: str, stored: NetworkFile) -> tuple[torch.device, list[str]]:
    """`auto` gives the device that would train the network. Also, notices."""
    is_large = stored.architecture.multiplications() >= LARGE_NETWORK_MULTIPLICATIONS
    return choose_device(name, gpu_is_faster=is_large and stored.agent != TABULAR)


def compute_for_playing(
    settings: ComputeSettings, stored: NetworkFile
) -> tuple[Compute, list[str]]:
    """`auto` gives fp32 and one thread. Also, notices."""
    device, notices = device_for_playing(settings.device, stored)
    compute, more = choose_compute(msgspec.structs.replace(settings, device=str(device)), 0, {})
    return compute, notices + more


def open_network(
    stored: NetworkFile, compute: Compute, maker: ModuleMaker | None = None
) -> Network:
    """The torch module of the file's `architecture`: its Q-network, or its actor."""
    if stored.agent == TABULAR:
        raise BadInputError("the file is the tabular agent's, and holds a table, not a network")
    weights = {name: stored.weights[name] for name in stored.architecture.weight_shapes()}
    return build_network(stored.architecture, weights, compute, maker)


def open_player(
    stored: NetworkFile,
    compute: Compute,
    seed: int,
    maker: ModuleMaker | None = None,
    task: Task | None = None,
    softmax_beta: float | None = None,
) -> Player:
    """It plays in the file's own spaces, or in those of a `task`, which it must fit.

    With a `softmax_beta`, a table is played by its behaviour policy.
    """
    observations, actions = (
        compatibility.observation_space(stored),
        compatibility.action_space(stored),
    )
    outputs = np.arange(stored.architecture.actions)
    if task is not None:
        compatibility.check_observations_fit(stored, task)
        outputs = compatibility.match_actions(stored, task)
        observations, actions = task.observations, task.actions
    if stored.agent == TABULAR:
        controller = Controller(stored.weights[TABLE], observations, actions, seed)
        controller.beta = softmax_beta
        return controller

    decider: BatchPolicy
    if stored.agent == DDPG:
        networks = ActorCritic(stored, compute)
        decider = DeterministicPolicy(networks, ActionLayout(actions), stored.reward_scale)
    elif stored.agent == PPO:
        known = outputs if task and task.action_codes else None
        decider = LikeliestPolicy(open_network(stored, compute), ActionLayout(actions), known)
    else:
        q_values = open_network(stored, compute, maker).q_values
        decider = GreedyPolicy(q_values, actions, outputs, stored.reward_scale)
    return NetworkPlayer(decider, observations, stored.architecture, seed)


@under_torch_defaults("init", "step")
class FrozenAgent(BatchAgent):
    def __init__(self, network_module: Any = "") -> None:
        self._network_module = network_module
        self._resources = contextlib.ExitStack()

    def describe(self) -> AgentDescription:
        return AgentDescription("frozen")

    def init(self, setup: AgentSetup) -> AgentReport:
        stored, task = NetworkFile.from_state(setup.network), setup.task
        self._epsilon = ExplorationSettings.take_from(setup.settings).test_epsilon
        compute, notices = compute_for_playing(ComputeSettings.take_from(setup.settings), stored)
        self._resources.enter_context(compute.applied())
        maker = ModuleMaker.load(self._network_module)
        beta = TabularSettings.take_from(setup.settings).test_beta
        self._player = open_player(stored, compute, setup.seed, maker, task, beta)
        known, offered = stored.task.action_codes if stored.task else (), task.action_codes
        if known and offered and len(known) != len(offered):
            notices.append(
                f"the network knows {len(known)} actions and this action set has {len(offered)}: "
                "it chooses among those in both, and explores the whole set"
            )
        return AgentReport(compute.facts(), notices)

    def step(self, batch: AgentCalls) -> Choices:
        return self._player.play(batch, self._epsilon)

    def cleanup(self) -> None:
        self._resources.close()
