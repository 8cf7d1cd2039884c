"""The commands that run one role: `glueq agent`, `environment`, `experiment`, `glue` and `keys`."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from glueq.agent.config import UPDATE_RULES, ComputeSettings
from glueq.agent.registry import AGENTS
from glueq.cli.flags import CLASSIC_PLACE, Parser, read_role_flags
from glueq.common.errors import BadInputError, GlueqError, PeerLostError, RoleFailedError
from glueq.common.settings import names_in
from glueq.common.stopping import StopRequest
from glueq.common.terminal import say
from glueq.config.options import OPTIONS, SCHEDULE_FLAGS, pick
from glueq.config.schema import AGENT_CODE, WRAPPERS, PlaceSettings, RunSettings, TaskSettings
from glueq.environment.settings import AtariSettings
from glueq.glue.classic.connection import listening_address
from glueq.glue.classic.listener import Listener
from glueq.glue.classic.remote import relay
from glueq.glue.zmq import sockets
from glueq.launch.processes import Launcher
from glueq.launch.roles import adopt_registration, make_agent, make_environment, serve_role
from glueq.storage.files import with_home

_AGENT_FLAGS = ("address", "keys", *AGENT_CODE, "agent_arg")
_CLASSIC_AGENT_FLAGS = (
    *(*CLASSIC_PLACE, "run_dir", "frame_skip", "resize_method", "checkpoint_minutes"),
    *SCHEDULE_FLAGS,
    *names_in(RunSettings, ComputeSettings, *(entry.settings for entry in AGENTS.values())),
)


def agent_command(arguments: Sequence[str]) -> int:
    """`glueq agent`: the agent in a process of its own."""
    description = "Be the agent of the experiment at --address, which sends the settings."
    stop, launcher, arguments = _attach(arguments)
    flags, is_classic = read_role_flags(
        "agent", description, arguments, _AGENT_FLAGS, _CLASSIC_AGENT_FLAGS
    )
    if is_classic:
        from glueq.launch.classic import run_agent

        with stop.on_signals():
            run_agent(flags, stop)
        return 0
    if flags.get("update_rule") in UPDATE_RULES:
        raise BadInputError(
            "a built-in --update-rule needs --classic: else the experiment sends it"
        )
    place = PlaceSettings.take_from(flags)
    return serve_role("agent", lambda: make_agent(flags), place, stop, launcher is not None)


_ENVIRONMENT_FLAGS = ("address", "keys", "rom", "env", "env_arg", *WRAPPERS, "single_instance")
_CLASSIC_ENVIRONMENT_FLAGS = (
    *CLASSIC_PLACE,
    "protocol",
    "seed",
    "deterministic",
    "display_screen",
    *names_in(AtariSettings),
)


def environment_command(arguments: Sequence[str]) -> int:
    """`glueq environment`: environments in a process of their own."""
    description = "Be an environment of the experiment at --address, which sends the settings."
    stop, launcher, arguments = _attach(arguments)
    flags, is_classic = read_role_flags(
        "environment", description, arguments, _ENVIRONMENT_FLAGS, _CLASSIC_ENVIRONMENT_FLAGS
    )
    if is_classic:
        from glueq.launch.classic import run_environment

        with stop.on_signals():
            run_environment(flags, stop)
        return 0
    task, rom = TaskSettings.take_from(flags), flags.get("rom", "")
    if task.env and rom:
        raise BadInputError("--rom and --env both name the environment; choose one")
    if launcher and launcher.handover.registration:
        adopt_registration(launcher.handover.registration)
    required = {} if launcher else _game_named_by(flags)
    env, rom = ("", required.pop("rom")) if required else (task.env, rom)
    return serve_role(
        "environment",
        lambda: make_environment(
            env,
            rom,
            task.env_arg,
            task.wrapper,
            task.single_instance,
            task.training_wrapper,
            required,
        ),
        PlaceSettings.take_from(flags),
        stop,
        launcher is not None,
    )


def _attach(arguments: Sequence[str]) -> tuple[StopRequest, Launcher | None, list[str]]:
    """The launcher that started this role, if any, and the arguments with those it hands over."""
    stop = StopRequest()
    launcher = Launcher.attach(stop)
    return stop, launcher, [*arguments, *(launcher.handover.flags if launcher else ())]


def _game_named_by(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Atari's settings, if `--env` names a game. A launcher has settled that already."""
    from glueq.launch.request import make_request

    request = make_request(pick(flags, ("env", "env_arg", "wrapper")) if flags.get("env") else {})
    return request.named if request.rom else {}


def experiment_command(arguments: Sequence[str]) -> int:
    """`glueq experiment`: the process that holds the glue and the run folder."""
    stop = StopRequest()
    launcher = Launcher.attach(stop)
    description = "Hold the glue and the run folder, for roles that connect to --address."
    try:
        with stop.on_signals(second_interrupt_aborts=launcher is None):
            flags, is_classic = read_role_flags("experiment", description, arguments, OPTIONS)
            if is_classic:
                from glueq.launch.classic import run_experiment

                run_experiment(flags, stop)
                return 0
            from glueq.launch.request import make_request
            from glueq.launch.training import host_experiment

            host_experiment(make_request(flags), stop, launcher)
    except GlueqError as error:
        if launcher is not None:
            launcher.leave_note("ended", "")
            if isinstance(error, PeerLostError | RoleFailedError):
                launcher.leave_note("role-died", "")
        raise
    finally:
        if launcher is not None and launcher.is_gone:
            shutil.rmtree(launcher.folder, ignore_errors=True)
    if launcher is not None:
        launcher.leave_note("ended", "")
    return 0


def glue_command(arguments: Sequence[str]) -> int:
    """`glueq glue`: relay between three classic RL-Glue clients."""
    description = "Stand in for rl_glue: join a classic agent, environment and experiment."
    flags = Parser("glue", description, ["glue_port", "glue_host"]).read(arguments)
    place, stop = PlaceSettings.take_from(flags), StopRequest()
    address = listening_address(place.glue_host, place.glue_port)
    roles = ("agent", "environment", "experiment")
    with (
        stop.on_signals(),
        Listener(address, roles, stop) as listener,
    ):
        relay(listener.wait_for_roles())
    return 0


def keys_command(arguments: Sequence[str]) -> int:
    """`glueq keys`: make CURVE keys for roles on other hosts."""
    description = "Make CURVE keys in a folder. Keys that are there already are kept."
    parser = Parser("keys", description, [], usage="FOLDER [NAME ...] ")
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument(
        "names",
        metavar="NAME",
        nargs="*",
        default=[sockets.SERVER_NAME, "agent", "environment"],
        help="whose keys to make; by default the three roles'",
    )
    flags = parser.read(arguments)
    folder = Path(with_home(flags["folder"]))
    for name in flags["names"]:
        if not re.fullmatch(r"[\w-]+", name):
            raise BadInputError(f"a key's name takes letters, digits, - and _, not {name!r}")
    for name in flags["names"]:
        is_new = sockets.create_keys(folder, name)
        say(f"{'made' if is_new else 'kept'} {folder / name}.key and .key_secret")
    say(
        f"\nOn another host, a role needs a folder with {sockets.SERVER_NAME}.key and its own "
        f".key_secret.\nThe experiment admits every .key in {folder}. Pass --keys FOLDER to both."
    )
    return 0
