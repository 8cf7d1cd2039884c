"""An agent's or environment's process, from connecting to its exit status."""

import sys
from collections.abc import Callable

from glueq.common.errors import BadInputError, PeerLostError, StoppedError
from glueq.common.isolation import shielded_subprocesses
from glueq.common.stopping import StopRequest
from glueq.glue.messages import RoleName
from glueq.glue.native.server import serve
from glueq.glue.roles import Role
from glueq.settings import PlaceSettings
from glueq.terminal import say


def serve_role(
    name: RoleName,
    make_role: Callable[[], Role],
    place: PlaceSettings,
    stop: StopRequest,
    has_launcher: bool,
) -> int:
    if not place.address:
        raise BadInputError(f"glueq {name} needs the experiment's --address")
    if has_launcher:  # then the experiment does the explaining
        with stop.on_signals(second_interrupt_aborts=False):
            try:
                return serve(name, make_role, place.address, stop, place.keys).exit_status
            except (PeerLostError, StoppedError) as error:
                return error.exit_status
    with stop.on_signals(), shielded_subprocesses():
        role = make_role()  # so that a mistake shows here and now
        say(f"glueq: the {name} is connecting to {place.address}", sys.stderr)
        goodbye = serve(name, lambda: role, place.address, stop, place.keys)
    if goodbye.reason:
        say(f"glueq: {goodbye.reason}", sys.stderr)
    return goodbye.exit_status
