"""`glueq train`"""

from collections.abc import Sequence

from glueq.flags import Parser
from glueq.options import OPTIONS


def main(arguments: Sequence[str]) -> int:
    description = "Train an agent. Later overrides earlier: preset, --protocol, --config, flags."
    flags = Parser("train", description, OPTIONS).read(arguments)

    from glueq.request import make_request
    from glueq.supervisor import supervise

    request = make_request(flags)
    is_finished = request.resumed and request.resumed.finished
    if is_finished or (
        request.processes.transport == "in-process" and not request.place.max_restarts
    ):
        from glueq.training import train_here

        train_here(request)
        return 0
    return supervise(request, arguments)
