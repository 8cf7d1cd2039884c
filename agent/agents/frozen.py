"""A stored network that plays and never learns. It needs no replay."""

import contextlib
from typing import Any

from glueq.agent.networks.user_network import ModuleMaker
from glueq.agent.playing.stored import compute_for_playing, open_player
from glueq.agent.settings import ComputeSettings, ExplorationSettings
from glueq.agent.tabular.settings import TabularSettings
from glueq.agent.torch_defaults import under_torch_defaults
from glueq.glue.messages import AgentCalls, AgentDescription, AgentReport, AgentSetup, Choices
from glueq.glue.roles import BatchAgent
from glueq.storage.network_file import NetworkFile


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
