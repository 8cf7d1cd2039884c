"""`glueq experiment`"""

import shutil
import sys
from collections.abc import Sequence

from glueq import announcements, peers
from glueq.children import Lifeline
from glueq.classic import roles as classic_roles
from glueq.classic.flags import read_role_flags
from glueq.common.errors import BadInputError, GlueqError, PeerLostError, RoleFailedError
from glueq.common.stopping import StopRequest
from glueq.glue.native.sockets import private_address
from glueq.options import OPTIONS
from glueq.request import Request, make_request
from glueq.terminal import say
from glueq.training import run_experiment


def main(arguments: Sequence[str]) -> int:
    stop = StopRequest()
    launcher = Lifeline.attach(stop)
    description = "Hold the glue and the run folder, for roles that connect to --address."
    try:
        with stop.on_signals(second_interrupt_aborts=launcher is None):
            flags, is_classic = read_role_flags("experiment", description, arguments, OPTIONS)
            if is_classic:
                classic_roles.run_experiment(flags, stop)
                return 0
            request = make_request(flags)
            if request.resumed and request.resumed.finished:
                announcements.already_finished(request)
            elif launcher is None:
                _run_alone(request, stop)
            else:
                _run_for(launcher, request, stop)
    except GlueqError as error:
        if launcher is not None:
            launcher.leave_note("ended", "")
            if isinstance(error, PeerLostError | RoleFailedError):
                launcher.leave_note("role-died", "")
        raise
    finally:
        if launcher is not None and launcher.cut:
            shutil.rmtree(launcher.folder, ignore_errors=True)
    if launcher is not None:
        launcher.leave_note("ended", "")
    return 0


def _run_alone(request: Request, stop: StopRequest) -> None:
    if peers.remote_peers(request) and not request.place.address:
        raise BadInputError("glueq experiment needs --address, such as tcp://127.0.0.1:5555")

    def listening(address: str) -> None:
        say(f"glueq: waiting for the other roles on {address}", sys.stderr)

    with peers.connect(request, stop, request.place.address, listening) as glue:
        run_experiment(request, glue, stop)


def _run_for(launcher: Lifeline, request: Request, stop: StopRequest) -> None:
    address = request.place.address or private_address(launcher.folder)
    with peers.connect(
        request, stop, address, lambda bound: launcher.leave_note("address", bound)
    ) as glue:
        run_experiment(request, glue, stop, lambda path: launcher.leave_note("run", str(path)))
