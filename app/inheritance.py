"""What a run or an evaluation takes over from the network file that it starts from."""

import re
from collections.abc import Mapping
from typing import Any

from glueq.agent import config as agent
from glueq.agent.registry import AGENTS, AUTO, OWN_GROUPS
from glueq.agent.tabular.config import TabularSettings
from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.common.user_code import EXTERNAL, names_code, split_spec
from glueq.environment.settings import AtariSettings
from glueq.experiment.settings import ScheduleSettings
from glueq.options import OPTIONS, names_in, pick, read_settings
from glueq.storage.action_layout import TABULAR
from glueq.storage.network_file import NetworkFile, read_network

_SHAPE = (
    *(
        "network_type",
        "layer",
        "phi_length",
        "dueling",
        "action_input",
        "network_arg",
        "encoder_arg",
    ),
    *("atoms", "value_min", "value_max", "noisy", "normalise_observations", "keep_colour"),
    *("preprocessing_version", "twin_critics", "memory_length"),
)
_VIEW = (
    *("rom", "game_mode", "difficulty", "action_set"),
    *("frame_skip", "frame_pooling", "resize_method", "atari_observation"),
)
_RECIPE = {
    "preset",
    *names_in(AtariSettings, ScheduleSettings),
    *names_in(agent.LearnerSettings, agent.ReplaySettings, agent.ExplorationSettings),
    *names_in(agent.TighteningSettings, *OWN_GROUPS),
} - {"demonstrations", "guide", "guide_actions", "display_screen", "pause", "target_score"}


def inherited_settings(network: NetworkFile, given: Mapping[str, Any]) -> dict[str, Any]:
    """Its shape and its view of the game; unless a preset is named, how it was trained, too."""
    names = {*_SHAPE, *_VIEW} | (set() if "preset" in given else _RECIPE)
    inherited = read_settings(
        pick(network.settings, sorted(names)), "the network file", stored=True
    )
    inherited |= {
        "phi_length": network.architecture.history_frames,
        "dueling": network.architecture.dueling,
    }
    inherited["agent"] = _agent_for(network, given.get("agent", AUTO))
    inherited |= AGENTS[network.agent].settings_of_file(network)
    if names_code(inherited.get("update_rule", "")):  # a file's SPEC is never loaded
        del inherited["update_rule"]
    if "preset" not in given:
        inherited["test_epsilon"] = network.test_epsilon
    for name in _SHAPE:
        if name in given and given[name] != inherited.get(name, given[name]):
            raise BadInputError(
                f"{flag(name)} {given[name]} conflicts with the network file, "
                f"whose {name} is {inherited[name]}"
            )
    return inherited


def policy_to_play(network: NetworkFile, given: Mapping[str, Any]) -> dict[str, Any]:
    """Which of a table's policies the user asks for, if any: a β alone means its softmax."""
    asked = pick(given, ("test_policy", "softmax_beta"))
    if asked and network.agent != TABULAR:
        raise BadInputError(
            f"{flag(next(iter(asked)))} is for the tabular agent, but the network is "
            f"{network.agent}'s; --test-epsilon makes it explore"
        )
    if "softmax_beta" in asked and asked.setdefault("test_policy", "behaviour") != "behaviour":
        raise BadInputError("--softmax-beta is the behaviour policy's, but --test-policy is final")
    return asked


def behaviour_beta(network: NetworkFile, test_policy: Any, softmax_beta: Any) -> float | None:
    """For `load_policy`'s keywords. None for a greedy policy, which is its default."""
    given = {"test_policy": test_policy, "softmax_beta": softmax_beta}
    asked = policy_to_play(network, read_settings(given, "glueq.load_policy()"))
    own = read_settings(pick(network.settings, ["softmax_beta"]), "the network file", stored=True)
    return TabularSettings.take_from(own | asked).test_beta


def settings_for_transfer(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A transferred first layer keeps the kind of input that it was trained on. Also, notices."""
    from glueq.agent.networks.transfer import layer_numbers  # it brings OpenCV along

    donor = read_network(given["transfer_from"])
    if donor.agent == TABULAR:
        raise BadInputError("--transfer-from needs a network, but the file holds a table")
    takes_first = "1" in layer_numbers(given.get("transfer_layers", ""))
    if not takes_first or "normalise_observations" in given:
        return {}, []
    first_branch = donor.architecture.branches[0]
    if first_branch.kind == "one_hot":
        return {}, []
    value = first_branch.normalised
    notice = f"--normalise-observations is {str(value).lower()}, as the transferred layer 1 expects"
    return {"normalise_observations": value}, [notice]


def check_module(network: NetworkFile, given: Mapping[str, Any], where: str) -> None:
    """The user must name the network's encoder or whole module, and nothing that it lacks."""
    module = network.architecture.module
    if module and not given.get(module.setting):
        raise module.not_supplied()
    for name in filter(given.get, agent.MODULE_SETTINGS):
        if not module or name != module.setting:
            raise BadInputError(f"{flag(name)} conflicts with {where}, which has no such module")


def environment_of(network: NetworkFile, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that start the network's own environment, where the user named none.

    Code is never imported on a file's word: there the user is told which flag to pass.
    """
    task = network.task
    check_module(network, given, "the network file")
    if task is None:
        if "rom" not in given and "env" not in given:
            raise BadInputError("the network file does not say which game it plays; pass --rom")
        return {}
    supplied = set(map(_own_name, given.get("wrapper", [])))
    if not supplied.issuperset(map(_own_name, task.wrappers)) and not given.get("waive_wrappers"):
        flags = " ".join(f"--wrapper {name.removeprefix(EXTERNAL)}" for name in task.wrappers)
        raise BadInputError(
            f"the network was trained behind wrappers; pass {flags}, or --waive-wrappers"
        )
    if "rom" in given:
        return {}
    is_atari = task.kind == "atari" and bool(task.action_codes)
    is_named = re.fullmatch(r"\w+" if is_atari else r".+", task.name) and task.name.isprintable()
    if ("env" not in given and not is_named) or any("\0" in each for each in task.arguments):
        raise BadInputError("the network file's record of its environment is damaged")
    if "env" not in given and is_atari:
        return {"rom": task.name}
    is_classic = task.text is not None or task.name == "classic"
    if "env" not in given and (names_code(task.name) or is_classic):
        name = task.name.removeprefix(EXTERNAL)
        raise BadInputError(
            f"the network was trained on {name}, and glueq loads no code that a file names; "
            f"pass --env {name if ':' in name or name == 'classic' else 'FILE.py:' + name}"
        )
    same = "env" not in given or _own_name(given["env"]) == _own_name(task.name)
    own = OPTIONS["env_arg"].read_stored(task.arguments, "env_arg in the network file")
    arguments = [*(own if same else ()), *given.get("env_arg", [])]
    found: dict[str, Any] = {"env_arg": list(dict.fromkeys(arguments))}
    if same and "env" in given and not given["env"].startswith(EXTERNAL):
        # Copies that share a simulator would give wrong scores, and nothing would show it.
        for name in ("single_instance", "process_per_copy"):
            if name not in given and network.settings.get(name) is True:
                found[name] = True
    return {"env": given.get("env", task.name)} | found


def _agent_for(network: NetworkFile, named: str) -> str:
    if named in AGENTS and AGENTS[named].family != network.agent:
        raise BadInputError(
            f"--agent {named} conflicts with the network file, whose agent is {network.agent}"
        )
    own = network.settings.get("agent")
    is_known = isinstance(own, str) and own in AGENTS and AGENTS[own].family == network.agent
    return str(own) if is_known else network.agent


def _own_name(spec: str) -> str:
    """Without its file or module, which may have moved, or been a notebook."""
    return split_spec(spec)[1]
