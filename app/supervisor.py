"""`glueq train`'s own process: it starts the three roles, and sees them all out."""

import sys
import time
from collections.abc import Sequence

from glueq import peers
from glueq.children import STOP_GRACE_SECONDS, Child, Children
from glueq.common.errors import StoppedError
from glueq.common.stopping import StopRequest
from glueq.request import Request
from glueq.terminal import command_line, say

_POLL_SECONDS = 0.05


def supervise(request: Request, arguments: Sequence[str]) -> int:
    """Run to the end, and return the exit status. The experiment explains its own failures."""
    stop, restarts = StopRequest(), 0
    with stop.on_signals():
        while True:
            with Children() as children:
                experiment = children.start("experiment", arguments)
                status = _watch(children, experiment, request, stop)
                run = children.note("run")
                role_died = children.note("role-died") is not None
                if children.note("ended") is None and not stop.signal_name:
                    resume = (
                        f"; go on with: {command_line('train', '--resume', run)}" if run else ""
                    )
                    say(f"glueq: {experiment.death()}{resume}", sys.stderr)
                    status, role_died = 1, True
                elif children.note("ended") is None:
                    status = StoppedError(stop.signal_name).exit_status
            if not role_died or stop.signal_name or restarts == request.place.max_restarts:
                return status
            restarts += 1
            say(f"glueq: restart {restarts} of at most {request.place.max_restarts}", sys.stderr)
            if run:
                arguments = [*arguments, f"--run-dir={run}", "--resume=auto"]


def _watch(children: Children, experiment: Child, request: Request, stop: StopRequest) -> int:
    roles_started = death_reported = False
    polls_since_stop = 0  # not the clock, which runs on while a laptop sleeps
    while experiment.process.poll() is None:
        if not roles_started and not stop.signal_name and (address := children.note("address")):
            peers.start_roles(children, request, address)
            roles_started = True
        if stop.signal_name:
            if not polls_since_stop:
                children.ask_to_stop(stop.signal_name)
            polls_since_stop += 1
            if polls_since_stop * _POLL_SECONDS > STOP_GRACE_SECONDS:
                say("glueq: the run did not stop in time, and is killed", sys.stderr)
                break
        elif not death_reported and (death := children.first_death()):
            experiment.tell(f"lost {death}")
            death_reported = True
        time.sleep(_POLL_SECONDS)
    return experiment.process.poll() or 0
