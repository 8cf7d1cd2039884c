"""`glueq serve`"""

import contextlib
from collections.abc import Sequence

from glueq.agent.config import ComputeSettings
from glueq.agent.deploy.config import ServerSettings
from glueq.common.stopping import StopRequest
from glueq.deployment import Source, parser_for
from glueq.glue.spaces import describe
from glueq.looking.notices import notice
from glueq.terminal import say


def main(arguments: Sequence[str]) -> int:
    description = "Serve a network's actions to other programs, and pick up each new version of it."
    parser = parser_for("serve", description, ServerSettings)
    parser.add_settings(("device", "threads", "precision", "kernels"))
    flags = parser.read(arguments)
    settings, hardware = ServerSettings.take_from(flags), ComputeSettings.take_from(flags)
    source, _ = Source.open(flags, notice)

    from glueq.glue.native.policy_hub import address_of, listening
    from glueq.glue.native.sockets import private_address
    from glueq.storage.temporary import temporary_folder

    stop = StopRequest()
    with stop.on_signals(), contextlib.ExitStack() as resources:
        address = settings.address or private_address(resources.enter_context(temporary_folder()))
        socket = resources.enter_context(listening(address, settings.keys))

        from glueq.agent.deploy.server import Server

        module = source.settings.module
        server = Server(source.path, source.read, module, settings, hardware, notice)
        welcome = server.policy.welcome
        codes = f", for the joystick codes {list(welcome.action_codes)}"
        say(
            f"Serving {source.path} at {address_of(socket)}\n"
            f"Observations: {describe(welcome.observations)}\n"
            f"Actions: {describe(welcome.actions)}{codes if welcome.action_codes else ''}; "
            f"ε {settings.test_epsilon:g}"
        )
        server.run(socket, stop)
    stop.raise_if_requested()
    return 0
