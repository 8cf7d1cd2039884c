"""The policy server's settings. Nothing here is heavy."""

from typing import Annotated

from glueq.common.settings import Settings, about


class ServerSettings(Settings, frozen=True):
    """Serving"""

    address: Annotated[
        str, about("tcp://HOST:PORT or ipc://PATH; by default a socket that only you can reach")
    ] = ""
    keys: Annotated[str, about("the folder of keys that an address beyond loopback needs")] = ""
    test_epsilon: Annotated[
        float, about("the share of random actions; 0 by default", ge=0, le=1)
    ] = 0.0
    seed: Annotated[int, about("fixes the random actions", ge=0)] = 0
    max_clients: Annotated[int, about("at one time; 256 by default", ge=1, le=10_000)] = 256
    idle_seconds: Annotated[
        float, about("forget a client that is silent for this long; 600 by default", gt=0)
    ] = 600.0
