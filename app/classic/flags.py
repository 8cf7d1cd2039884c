"""The flags of a role that runs alone: a few for our glue, and many more with `--classic`."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.flags import Parser

CLASSIC_PLACE = ("glue_host", "glue_port", "config", "preset", "quiet")


def read_role_flags(
    role: str,
    description: str,
    arguments: Sequence[str],
    native: Collection[str],
    classic: Iterable[str] = (),
) -> tuple[dict[str, Any], bool]:
    """The flags, and whether `--classic` was one of them."""
    parser = Parser(role, description, dict.fromkeys([*native, *classic]))
    parser.add_argument(
        "--classic",
        action="store_true",
        help="join the classic RL-Glue at RLGLUE_HOST and RLGLUE_PORT, with settings of its own",
    )
    flags = parser.read(arguments)
    is_classic = flags.pop("classic", False)
    for name in flags:
        if name not in native and not is_classic:
            raise BadInputError(
                f"{flag(name)} needs --classic: without it, the experiment sends the settings"
            )
    return flags, is_classic
