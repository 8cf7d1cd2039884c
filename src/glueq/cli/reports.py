"""`glueq plot` and `glueq report`."""

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from glueq.cli.flags import Parser
from glueq.common.terminal import say
from glueq.config.commands import (
    PLOT_OPTIONS,
    REPORT_OPTIONS,
    RUN_HELP,
    PlotSettings,
    ReportSettings,
)


def plot_command(arguments: Sequence[str]) -> int:
    """`glueq plot`: write one figure."""
    description = (
        "Draw the learning curves of runs, or their statistics across games (aggregates, "
        "aggregate-curves, profile, improvement); or one network's first layer (filters), its "
        "values over a grid (heat-map) or along an episode, or how they came true (returns)."
    )
    parser = Parser("plot", description, [], usage="RUN... ")
    parser.add_argument("runs", metavar="RUN", nargs="+", help=f"{RUN_HELP}; or a NETWORK")
    for option in PLOT_OPTIONS.values():
        parser.add_option(option)
    flags = parser.read(arguments)
    paths, own = [Path(each) for each in flags.pop("runs")], PlotSettings.take_from(flags)
    out = own.out or f"{own.kind}.png"

    from glueq.reports.plot import make_plot

    with contextlib.redirect_stdout(sys.stderr):
        make_plot(paths, flags | {"out": out})
    say(f"Wrote {out}")
    return 0


def report_command(arguments: Sequence[str]) -> int:
    """`glueq report`: compare runs, as a page, JSON or files."""
    description = (
        "Compare arms with each other and with published baselines: as one self-contained HTML "
        "page, as JSON, or as a paper's tables and figures. --rom names the game of "
        "deep_q_rl's runs."
    )
    parser = Parser("report", description, [], usage="RUN... ")
    parser.add_argument("runs", metavar="RUN", nargs="+", help=RUN_HELP)
    for option in REPORT_OPTIONS.values():
        parser.add_option(option)
    flags = parser.read(arguments)
    runs, own = [Path(each) for each in flags.pop("runs")], ReportSettings.take_from(flags)
    out = own.out or ("" if own.json or own.export else "report.html")

    from glueq.reports.report import make_report

    data = make_report(runs, flags | {"out": out})
    if own.json:
        say(json.dumps(data(), allow_nan=False))
    for written in filter(None, (out, own.export)):
        say(f"Wrote {written}", sys.stderr if own.json else sys.stdout)
    return 0
