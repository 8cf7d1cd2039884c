"""RL_init: ask the peers what they are, settle the settings, and initialise both."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.common.settings import flag
from glueq.config.protocols import protocol_name
from glueq.config.resolve import resolve
from glueq.glue.machine import Glue
from glueq.glue.messages import (
    NORMALISER,
    RENDERS,
    AgentReport,
    AgentSetup,
    EnvironmentSetup,
    Task,
    UpdateMode,
    WrapperUpdate,
)
from glueq.launch.request import Request
from glueq.storage.agent_files import read_agent_files
from glueq.storage.network_file import read_network


@dataclasses.dataclass
class Started:
    settings: dict[str, Any]
    task: Task
    report: AgentReport
    test_copies: list[int]
    protocol: str  # empty outside Atari


def start(
    request: Request,
    glue: Glue,
    from_checkpoint: bool = False,
    training: bool = True,
    renders: bool = False,
) -> Started:
    """With `renders`, the environment gets ready to answer `render`."""
    raw_task, agent = glue.environment.describe(), glue.agent.describe()
    settings = resolve(request.given, request.inherited, raw_task, agent)
    if agent.single_copy and (settings["nn_file"] or settings["transfer_from"]):
        raise BadInputError(f"the agent {agent.name} cannot start from a network file")
    if training:
        _settle_schedule(settings, request.given)
    renders = renders or settings["display_screen"] or (training and settings["keep_video"])

    training_copies = settings["num_envs"] if training else 0
    first_test_copy = 0 if raw_task.single_instance or agent.single_copy else training_copies
    test_copies = list(range(first_test_copy, first_test_copy + settings["test_envs"]))
    copies = sorted({*range(training_copies), *test_copies})
    task = glue.init_environment(
        EnvironmentSetup(settings | {RENDERS: renders}, settings["seed"], copies, agent.classic)
    )
    if task.action_codes:
        settings["rom"] = task.name
    else:
        settings.pop("rom", None)  # the old ALE does not say which game it plays

    earlier = request.resumed.record if request.resumed else {}
    if task.action_codes and earlier.get("environment", task.name) != task.name:
        raise BadInputError(
            f"--rom {task.name} conflicts with the run, whose rom is {earlier['environment']}"
        )
    needs_donor = settings["transfer_from"] and not from_checkpoint
    report = glue.init_agent(
        AgentSetup(
            settings,
            settings["seed"],
            task,
            training_copies,
            network=request.network.to_state() if request.network else None,
            donor=read_network(settings["transfer_from"]).to_state() if needs_donor else None,
            files={} if from_checkpoint else read_agent_files(settings, task),
            earlier_facts=earlier.get("agent", {}) if from_checkpoint else {},
        )
    )
    for text in report.notices:
        logger.warning(text)
    if request.network and not from_checkpoint:
        played = range(training_copies) if training else test_copies
        _restore_wrappers(request, glue, task, list(played), training)
    if task.applied and not task.action_codes:
        logger.warning(
            f"the old ALE plays as its own flags say, so start it with -frame_skip "
            f"{task.applied.frame_skip}; of glueq's Atari settings, only --resize-method applies"
        )
    protocol = protocol_name(settings) if task.action_codes else ""
    return Started(settings, task, report, test_copies, protocol)


def _restore_wrappers(
    request: Request, glue: Glue, task: Task, copies: list[int], training: bool
) -> None:
    """Give the wrappers what they learnt beside the network."""
    assert request.network is not None
    state = request.network.wrapper_state
    if state is None:
        if NORMALISER in task.watched_wrappers:
            logger.warning(
                f"the network file has no statistics for {NORMALISER}, which so begins anew"
            )
        return
    missing = [name for name in state.observers if name not in task.watched_wrappers]
    if missing and not request.task.waive_wrappers:
        raise BadInputError(
            f"the network was trained behind {missing[0]}, which {task.name} lacks; add it with "
            "--wrapper, or pass --waive-wrappers"
        )
    if task.watched_wrappers:
        mode: UpdateMode = "train" if training else "freeze"
        glue.environment.update_wrappers(WrapperUpdate(copies, state, mode))


def _settle_schedule(settings: dict[str, Any], given: Mapping[str, Any]) -> None:
    groups, copies = settings["copy_groups"], settings["num_envs"]
    if groups > copies and "copy_groups" in given:
        raise BadInputError(
            f"--copy-groups {groups} needs as many copies, but --num-envs is {copies}"
        )
    settings["copy_groups"] = min(groups, copies)  # a preset's groups give way to fewer copies
    for name in ("test_episodes", "keep_video"):
        if settings[name] and not settings["test_length"]:
            raise BadInputError(f"{flag(name)} needs tests, but --test-length is 0")
