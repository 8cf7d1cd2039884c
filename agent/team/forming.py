"""Giving an agent's learner a team. A run with one learner never imports this."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from glueq.agent.compute import Compute
from glueq.agent.learning.batches import Batch
from glueq.agent.learning.learner import Outcome, QLearner
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.ppo.learner import FIGURES, PpoLearner
from glueq.agent.team import torchrun
from glueq.agent.team.crews import Crew, OwnCrew
from glueq.agent.team.jobs import Job, PpoJob, QJob
from glueq.agent.team.lead import Team
from glueq.agent.team.meeting import Place
from glueq.agent.team.messages import Briefing, as_tensors
from glueq.glue.errors import BadInputError
from glueq.glue.messages import AgentSetup
from glueq.glue.settings import flag
from glueq.storage.network_file import NetworkFile

_NO_CODE = {"loss": "", "network_module": ""}


def share_q_learning(learner: QLearner, setup: AgentSetup, code: Mapping[str, Any]) -> Team:
    network = learner.network
    stored = NetworkFile(
        architecture=network.architecture,
        weights=network.get_weights(),
        task=setup.task,
        step=0,
        test_epsilon=0.0,
    )
    team = _form(QJob(learner), stored, setup, code, learner.frozen_layers)

    def gradients(batch: Batch, seed: int) -> tuple[Outcome, list[Tensor]]:
        report, gradients = team.gradients(batch, seed)
        priorities = as_tensors(report.per_sample, network.compute.device)["priorities"]
        metrics = {name: priorities.new_tensor(mean) for name, mean in report.metrics.items()}
        return Outcome(priorities.new_tensor(report.loss), priorities, metrics, None), gradients

    learner.team_gradients = gradients
    return team


def share_ppo(
    learner: PpoLearner, networks: ActorCritic, stored: NetworkFile, setup: AgentSetup
) -> Team:
    team = _form(PpoJob(learner, networks), stored, setup, _NO_CODE)

    def gradients(batch: Batch) -> tuple[list[Tensor], Tensor]:
        report, gradients = team.gradients(batch, 0)
        return gradients, torch.tensor([report.metrics[name] for name in FIGURES])

    learner.team_gradients = gradients
    return team


def check_gpus(device: torch.device, learners: int, on_this_host: int) -> None:
    if device.type != "cuda":
        return
    first, found = device.index or 0, torch.cuda.device_count()
    if first + on_this_host > found:
        raise BadInputError(
            f"--learners {learners} and --device {device} need a GPU for each learner, from "
            f"cuda:{first} up, but torch finds {found}; lower --learners, or use --device cpu"
        )


def _form(
    job: Job,
    stored: NetworkFile,
    setup: AgentSetup,
    code: Mapping[str, Any],
    frozen_layers: Collection[str] = (),
) -> Team:
    compute = job.compute
    briefing = Briefing(
        stored.to_state(),
        list(frozen_layers),
        setup.settings,
        gpu=(compute.device.index or 0) if compute.device.type == "cuda" else None,
        precision=compute.precision,
        threads=compute.threads,
        torch_threads=compute.torch_threads,
    )
    return Team(_recruit(compute, code), job, briefing)


def _recruit(compute: Compute, code: Mapping[str, Any]) -> Crew:
    size = compute.learners
    for name, source in code.items():
        if not isinstance(source, str):
            raise BadInputError(
                f"--learners {size} and a Python object as {flag(name)} cannot combine: the "
                "other processes need a SPEC, such as file.py:Name"
            )
    if torchrun.learners():
        place = Place.of_torchrun()
        check_gpus(compute.device, size, place.size_on_host)
        return Crew(place)
    check_gpus(compute.device, size, size)
    return OwnCrew(size, code)
