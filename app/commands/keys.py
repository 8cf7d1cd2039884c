"""`glueq keys`"""

import re
from collections.abc import Sequence
from pathlib import Path

from glueq.common.errors import BadInputError
from glueq.flags import Parser
from glueq.glue.native import sockets
from glueq.storage.files import with_home
from glueq.terminal import say


def main(arguments: Sequence[str]) -> int:
    description = "Make CURVE keys in a folder. Keys that are there already are kept."
    parser = Parser("keys", description, [], usage="FOLDER [NAME ...] ")
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument(
        "names",
        metavar="NAME",
        nargs="*",
        default=[sockets.SERVER_NAME, "agent", "environment"],
        help="whose keys to make; by default the three roles'",
    )
    flags = parser.read(arguments)
    folder = Path(with_home(flags["folder"]))
    for name in flags["names"]:
        if not re.fullmatch(r"[\w-]+", name):
            raise BadInputError(f"a key's name takes letters, digits, - and _, not {name!r}")
    for name in flags["names"]:
        is_new = sockets.create_keys(folder, name)
        say(f"{'made' if is_new else 'kept'} {folder / name}.key and .key_secret")
    say(
        f"\nOn another host, a role needs a folder with {sockets.SERVER_NAME}.key and its own "
        f".key_secret.\nThe experiment admits every .key in {folder}. Pass --keys FOLDER to both."
    )
    return 0
