"""`glueq record`"""

from collections.abc import Sequence
from pathlib import Path

from glueq.common.errors import BadInputError
from glueq.demonstrating.settings import RecordSettings
from glueq.flags import Parser
from glueq.looking.notices import notice
from glueq.looking.settings import NETWORK_HELP, PLAY_FLAGS
from glueq.options import options_of, pick
from glueq.terminal import say


def main(arguments: Sequence[str]) -> int:
    description = (
        "Save play for --demonstrations and --guide: a network's, or without one your own, "
        "from the keyboard."
    )
    parser = Parser("record", description, [], usage="[NETWORK] ")
    parser.add_argument("network", metavar="NETWORK", nargs="?", default=None, help=NETWORK_HELP)
    for option in options_of(RecordSettings).values():
        parser.add_option(option)
    parser.add_settings(PLAY_FLAGS)
    flags = parser.read(arguments)
    if "out" in flags and "minari" in flags:
        raise BadInputError("--out and --minari both say where to write; choose one")
    network, own = flags.pop("network"), RecordSettings.take_from(flags)

    from glueq.demonstrating.recorder import record

    summary = record(Path(network) if network else None, pick(flags, PLAY_FLAGS), own, notice)
    say(f"{'Added to' if own.append else 'Wrote'} {own.minari or own.out}: {summary}")
    return 0
