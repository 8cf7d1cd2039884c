"""`glueq agent`"""

from collections.abc import Sequence

from glueq.agent.config import PARTS, UPDATE_RULES
from glueq.children import Lifeline
from glueq.classic.flags import CLASSIC_PLACE, read_role_flags
from glueq.common.errors import BadInputError
from glueq.common.stopping import StopRequest
from glueq.options import GROUPS, names_in
from glueq.roles import make_agent
from glueq.serving import serve_role
from glueq.settings import AGENT_CODE, PlaceSettings, RunSettings

_FLAGS = ("address", "keys", *AGENT_CODE, "agent_arg")
_CLASSIC_FLAGS = (
    *(*CLASSIC_PLACE, "run_dir", "frame_skip", "resize_method", *PARTS.values()),
    "checkpoint_minutes",
    *names_in(RunSettings, *(g for g in GROUPS if g.__module__.startswith("glueq.agent."))),
)


def main(arguments: Sequence[str]) -> int:
    description = "Be the agent of the experiment at --address, which sends the settings."
    stop = StopRequest()
    if launcher := Lifeline.attach(stop):
        arguments = [*arguments, *launcher.handover.flags]
    flags, is_classic = read_role_flags("agent", description, arguments, _FLAGS, _CLASSIC_FLAGS)
    if is_classic:
        from glueq.classic.agent import run_agent

        with stop.on_signals():
            run_agent(flags, stop)
        return 0
    if flags.get("update_rule") in UPDATE_RULES:
        raise BadInputError(
            "a built-in --update-rule needs --classic: else the experiment sends it"
        )
    place = PlaceSettings.take_from(flags)
    return serve_role("agent", lambda: make_agent(flags), place, stop, launcher is not None)
