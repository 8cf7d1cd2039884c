"""`glueq watch`"""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

from glueq.common.errors import BadInputError
from glueq.flags import Parser
from glueq.looking.notices import notice
from glueq.looking.settings import NETWORK_HELP, PLAY_FLAGS, WatchSettings
from glueq.options import options_of, pick
from glueq.terminal import say


def main(arguments: Sequence[str]) -> int:
    description = "Show a network at play, with its Q-values: in a window, or else as a video."
    parser = Parser("watch", description, [], usage="NETWORK ")
    parser.add_argument("network", metavar="NETWORK", help=NETWORK_HELP)
    for option in options_of(WatchSettings).values():
        parser.add_option(option)
    parser.add_settings(PLAY_FLAGS)
    flags = parser.read(arguments)
    network, own = Path(flags.pop("network")), WatchSettings.take_from(flags)
    flags = pick(flags, PLAY_FLAGS)

    from glueq.analysis.video import can_write_mp4, check_video_path
    from glueq.analysis.window import Window
    from glueq.looking import watching

    with contextlib.ExitStack() as resources:
        if not own.out:
            try:
                window = resources.enter_context(Window(f"glueq: {network}"))
            except BadInputError as reason:
                own.out = _unused_name(network, ".mp4" if can_write_mp4() else ".gif")
                notice(f"{reason}; writing {own.out} instead")
            else:
                watching.show(network, flags, own, window, notice)
                return 0
    check_video_path(Path(own.out))
    seconds = watching.film(network, flags, own, notice)
    say(f"Wrote {own.out}: {seconds:.1f} seconds")
    return 0


def _unused_name(network: Path, suffix: str) -> str:
    stem = network.absolute().name.removesuffix(".gz").removesuffix(".pkl")
    names = (f"{stem}{f'_{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not Path(name).exists())
