"""`glueq glue`"""

import sys
from collections.abc import Sequence

from glueq.common.stopping import StopRequest
from glueq.flags import Parser
from glueq.glue.classic.connection import listening_address
from glueq.glue.classic.listener import Listener
from glueq.glue.classic.remote import relay
from glueq.settings import PlaceSettings
from glueq.terminal import say


def main(arguments: Sequence[str]) -> int:
    description = "Stand in for rl_glue: join a classic agent, environment and experiment."
    flags = Parser("glue", description, ["glue_port", "glue_host"]).read(arguments)
    place, stop = PlaceSettings.take_from(flags), StopRequest()
    address = listening_address(place.glue_host, place.glue_port)
    roles = ("agent", "environment", "experiment")
    with (
        stop.on_signals(),
        Listener(address, roles, stop, lambda text: say(f"glueq: {text}", sys.stderr)) as listener,
    ):
        relay(listener.wait_for_roles())
    return 0
