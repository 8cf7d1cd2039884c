"""`glueq plot`"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from glueq.flags import Parser
from glueq.looking.settings import PLOT_OPTIONS, RUN_HELP, PlotSettings
from glueq.terminal import say


def main(arguments: Sequence[str]) -> int:
    description = (
        "Draw the learning curves of runs, or their statistics across games (aggregates, "
        "aggregate-curves, profile, improvement); or one network's first layer (filters), its "
        "values over a grid (heat-map) or along a game (episode), or how they came true (returns)."
    )
    parser = Parser("plot", description, [], usage="RUN... ")
    parser.add_argument("runs", metavar="RUN", nargs="+", help=f"{RUN_HELP}; or a NETWORK")
    for option in PLOT_OPTIONS.values():
        parser.add_option(option)
    flags = parser.read(arguments)
    paths, own = [Path(each) for each in flags.pop("runs")], PlotSettings.take_from(flags)
    out = own.out or f"{own.kind}.png"

    from glueq.looking.plotting import plot

    with contextlib.redirect_stdout(sys.stderr):
        plot(paths, flags | {"out": out})
    say(f"Wrote {out}")
    return 0
