"""What the agent's and the environment's loaders have in common."""

import importlib
import sys
from typing import Any

from glueq.common.errors import GlueqError
from glueq.common.stopping import StopRequest
from glueq.glue.classic import connection
from glueq.glue.classic.connection import Address, Connection, dialling_address
from glueq.glue.classic.python_codec import CodecObject


class Client:
    def __init__(self, instance: Any, role: str) -> None:
        self._callee = CodecObject(instance, role, names_role=False)
        self._role = role
        self._connection: Connection | None = None

    def connect(self, host: str, port: int, timeout: float = 0) -> None:
        """Keeps trying. `timeout` was the codec's pause between tries; ours is always short."""
        self._connection = connection.dial(Address(host, port), self._role, StopRequest())

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def serve(self) -> None:
        if self._connection is None:
            raise ConnectionError(f"the {self._role} is not connected; call connect() first")
        connection.serve(self._connection, self._role, self._callee)


def load(instance: Any, role: str) -> None:
    """A fault of the protocol ends the process in one line, where the codec spun or exited."""
    served = Client(instance, role)
    try:
        served.connect(*dialling_address())
        served.serve()
    except GlueqError as error:
        print(f"rlglue: {error}", file=sys.stderr)
        raise SystemExit(error.exit_status) from None
    finally:
        served.close()


def named_on_command_line() -> Any:
    """An instance of the class that has the same name as its module, the first argument."""
    if len(sys.argv) < 2:
        print(f"usage: {sys.argv[0]} MODULE", file=sys.stderr)
        raise SystemExit(2)
    return getattr(importlib.import_module(sys.argv[1]), sys.argv[1].rpartition(".")[2])()
