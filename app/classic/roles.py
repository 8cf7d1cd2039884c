"""Joining a classic glue, and the environment and the experiment there."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from glueq.classic.flags import CLASSIC_PLACE
from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.common.stopping import StopRequest
from glueq.experiment.classic import ClassicExperiment
from glueq.experiment.settings import LimitSettings, ScheduleSettings
from glueq.glue.classic import connection as client
from glueq.glue.classic import views
from glueq.glue.classic.connection import Connection, dialling_address
from glueq.glue.classic.exposed import ExposedEnvironment
from glueq.glue.classic.views import CLASSIC
from glueq.glue.classic.wire import Op
from glueq.glue.messages import RENDERS, AgentDescription, EnvironmentSetup, Task
from glueq.options import OPTIONS, names_in, read_settings
from glueq.peers import local_environment
from glueq.progress import Quiet, open_display
from glueq.recording import open_screen
from glueq.request import Request, make_request
from glueq.resolution import resolve
from glueq.settings import PlaceSettings
from glueq.storage.config_file import read_config
from glueq.terminal import say

_FAR_AGENT = AgentDescription(CLASSIC, single_copy=True, classic=True)
_COPY_SETTINGS = ("num_envs", "copy_groups", "test_envs", "env_processes", "process_per_copy")
_ENVIRONMENT_SETTINGS = ("rom", "env_arg", "wrapper")
_NATIVE_SCHEDULE = (
    *("episodes_per_epoch", "test_episodes", "test_every", "test_after"),
    *("save_every", "save_after", *names_in(LimitSettings)),
)
_EXPERIMENT_FLAGS = (
    *(*CLASSIC_PLACE, "protocol", "frame_skip", "frame_cap", "test_frame_cap"),
    *("epochs", "steps_per_epoch", "test_length", "target_score"),
)


@contextlib.contextmanager
def join(role: str, place: PlaceSettings, stop: StopRequest) -> Iterator[Connection]:
    if place.address or place.keys:
        raise BadInputError("--address and --keys are for glueq's own glue, not for --classic")
    address = dialling_address(place.glue_host, place.glue_port)
    if not place.quiet:
        say(f"glueq: the {role} is connecting to the classic glue on {address}", sys.stderr)
    with contextlib.closing(client.dial(address, role, stop)) as connection:
        yield connection


def classic_request(flags: Mapping[str, Any], has_environment: bool = False) -> Request:
    """Any run's config.toml will do: what it says of copies, or of a far environment, is let be."""
    given = dict(flags)
    if config := given.pop("config", ""):
        ignored = _COPY_SETTINGS + (() if has_environment else _ENVIRONMENT_SETTINGS)
        saved = read_settings(read_config(Path(config)), config)
        given = {name: value for name, value in saved.items() if name not in ignored} | given
    if given.get("resume"):
        raise BadInputError("under someone else's glue there are no checkpoints to --resume")
    return make_request(given if has_environment else given | {"env": CLASSIC})


def run_environment(flags: Mapping[str, Any], stop: StopRequest) -> None:
    request = classic_request(flags, has_environment=True)
    given, environment = request.given, local_environment(request)

    def setup_for(raw_task: Task) -> EnvironmentSetup:
        settings = resolve(given, request.inherited, raw_task, _FAR_AGENT)
        given["seed"] = settings["seed"] + 1  # for the next env_init, or every run would be alike
        settings[RENDERS] = settings["display_screen"]
        return EnvironmentSetup(settings, settings["seed"], [0], verbatim=True)

    try:
        # So that a mistake shows here and now, not when the other two roles have come.
        resolve(given, request.inherited, environment.describe(), _FAR_AGENT)
        with (
            open_screen(given, environment, Quiet().notice) as screen,
            join("environment", request.place, stop) as connection,
        ):
            exposed = ExposedEnvironment(environment, setup_for, screen.update if screen else None)
            client.serve(connection, "environment", exposed)
    finally:
        environment.cleanup()


def run_experiment(flags: Mapping[str, Any], stop: StopRequest) -> None:
    for name in flags:
        if name not in _EXPERIMENT_FLAGS:
            raise BadInputError(
                f"{flag(name)} has no effect on a --classic experiment, which only keeps the "
                "schedule; the agent and the environment take their own flags"
            )
    request = classic_request(flags)
    for name in _NATIVE_SCHEDULE:
        if request.given.get(name, OPTIONS[name].default) != OPTIONS[name].default:
            raise BadInputError(
                f"--config sets {name}, but a --classic experiment keeps only deep_q_rl's schedule"
            )
    with (
        join("experiment", request.place, stop) as glue,
        open_display(request.place.quiet) as display,
    ):
        task = views.first_look(*glue.call(Op.RL_INIT))
        settings = resolve(request.given, request.inherited, task, _FAR_AGENT)
        frames_per_step = settings.get("frame_skip", 1)
        ClassicExperiment(
            glue, ScheduleSettings.take_from(settings), frames_per_step, display
        ).run()
        glue.call(Op.RL_CLEANUP)
