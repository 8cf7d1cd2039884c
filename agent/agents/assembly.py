"""From an agent's setup and its user's code to a network and its learner."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from glueq.agent.agents.origin import first_network
from glueq.agent.agents.progress import Progress
from glueq.agent.backends.native.coverage import covered_multiplications
from glueq.agent.compute import choose_compute, keeping_floats
from glueq.agent.learning.learner import QLearner
from glueq.agent.learning.user_loss import UserLoss
from glueq.agent.networks import layouts
from glueq.agent.networks.user_network import ModuleMaker, build_network
from glueq.agent.settings import ComputeSettings, ExplorationSettings
from glueq.glue.actions import NumberedActions
from glueq.glue.messages import AgentReport, AgentSetup
from glueq.storage.network_file import NetworkFile


class Assembly(NamedTuple):
    learner: QLearner
    stored: NetworkFile | None  # the file that it began from
    maker: ModuleMaker | None
    report: AgentReport


def assemble(
    setup: AgentSetup,
    code: Mapping[str, Any],
    resources: contextlib.ExitStack | None,
    kind: type[QLearner] = QLearner,
) -> Assembly:
    """`code` has the `loss` and `network_module`. Without `resources`, torch is left as it is."""
    maker, loss = ModuleMaker.load(code["network_module"]), code["loss"]
    user_loss = UserLoss(loss, setup.settings.get("loss_arg", ())) if loss else None
    origin = first_network(setup, NumberedActions(setup.task.actions).count, maker)
    architecture = origin.architecture
    compute, notices = choose_compute(
        keeping_floats(
            ComputeSettings.take_from(setup.settings), architecture, setup.earlier_facts
        ),
        architecture.multiplications(),
        setup.earlier_facts,
        covered_multiplications(architecture),
    )
    if resources is not None:
        resources.enter_context(compute.applied())
    network = build_network(architecture, origin.weights, compute, maker)
    learner = kind(network, setup.settings, setup.seed, origin.frozen_layers, user_loss)
    facts = compute.facts() | {"network": layouts.summarise(architecture)}
    return Assembly(learner, origin.stored, maker, AgentReport(facts, notices + origin.notices))


def network_file(learner: QLearner, setup: AgentSetup, progress: Progress) -> NetworkFile:
    return NetworkFile(
        architecture=learner.network.architecture,
        weights=learner.sound_weights(learner.test_network),
        task=setup.task,
        step=progress.step,
        test_epsilon=ExplorationSettings.take_from(setup.settings).test_epsilon,
        reward_scale=progress.reward_scale,
        settings=setup.settings,
    )
