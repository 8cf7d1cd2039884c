"""From a network file of any agent to what plays it."""

import msgspec
import numpy as np
import torch

from glueq.agent.compute import Compute, choose_compute
from glueq.agent.ddpg.deterministic import Deterministic
from glueq.agent.device.choice import choose_device
from glueq.agent.networks import fit
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.networks.network import Network
from glueq.agent.networks.user_network import ModuleMaker, build_network
from glueq.agent.playing.greedy import Greedy
from glueq.agent.playing.player import Decider, NetworkPlayer, Player
from glueq.agent.ppo.likeliest import Likeliest
from glueq.agent.settings import ComputeSettings
from glueq.agent.tabular.controller import Controller
from glueq.glue.errors import BadInputError
from glueq.glue.messages import Task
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
    observations, actions = fit.observation_space(stored), fit.action_space(stored)
    outputs = np.arange(stored.architecture.actions)
    if task is not None:
        fit.check_observations_fit(stored, task)
        outputs = fit.match_actions(stored, task)
        observations, actions = task.observations, task.actions
    if stored.agent == TABULAR:
        controller = Controller(stored.weights[TABLE], observations, actions, seed)
        controller.beta = softmax_beta
        return controller

    decider: Decider
    if stored.agent == DDPG:
        networks = ActorCritic(stored, compute)
        decider = Deterministic(networks, ActionLayout(actions), stored.reward_scale)
    elif stored.agent == PPO:
        known = outputs if task and task.action_codes else None
        decider = Likeliest(open_network(stored, compute), ActionLayout(actions), known)
    else:
        q_values = open_network(stored, compute, maker).q_values
        decider = Greedy(q_values, actions, outputs, stored.reward_scale)
    return NetworkPlayer(decider, observations, stored.architecture, seed)
