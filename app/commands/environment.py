"""`glueq environment`"""

from collections.abc import Mapping, Sequence
from typing import Any

from glueq import registrations
from glueq.children import Lifeline
from glueq.classic.flags import CLASSIC_PLACE, read_role_flags
from glueq.common.errors import BadInputError
from glueq.common.stopping import StopRequest
from glueq.environment.settings import AtariSettings
from glueq.glue.roles import BatchEnvironment
from glueq.options import names_in, pick
from glueq.roles import make_environment
from glueq.serving import serve_role
from glueq.settings import PlaceSettings, TaskSettings

_FLAGS = ("address", "keys", "rom", "env", "env_arg", "wrapper", "single_instance")
_CLASSIC_FLAGS = (
    *CLASSIC_PLACE,
    "protocol",
    "seed",
    "deterministic",
    "display_screen",
    *names_in(AtariSettings),
)


def main(arguments: Sequence[str]) -> int:
    description = "Be an environment of the experiment at --address, which sends the settings."
    stop = StopRequest()
    if launcher := Lifeline.attach(stop):
        arguments = [*arguments, *launcher.handover.flags]
    flags, is_classic = read_role_flags(
        "environment", description, arguments, _FLAGS, _CLASSIC_FLAGS
    )
    if is_classic:
        from glueq.classic.roles import run_environment

        with stop.on_signals():
            run_environment(flags, stop)
        return 0
    task, rom = TaskSettings.take_from(flags), flags.get("rom", "")
    if task.env and rom:
        raise BadInputError("--rom and --env both name the environment; choose one")
    if launcher and launcher.handover.registration:
        registrations.take_over(launcher.handover.registration)
    named_game = None if launcher else _game_named_by(flags)
    return serve_role(
        "environment",
        lambda: (
            named_game
            or make_environment(task.env, rom, task.env_arg, task.wrapper, task.single_instance)
        ),
        PlaceSettings.take_from(flags),
        stop,
        launcher is not None,
    )


def _game_named_by(flags: Mapping[str, Any]) -> BatchEnvironment | None:
    """Atari, if `--env` is a game's name or id. A launcher has settled that already."""
    from glueq.request import make_request

    request = make_request(pick(flags, ("env", "env_arg", "wrapper")) if flags.get("env") else {})
    if "rom" not in request.given:
        return None
    from glueq.environment.atari import Atari

    required = request.inherited | request.given
    return Atari(required.pop("rom"), required)
