"""`glueq report`"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from glueq.flags import Parser
from glueq.looking.settings import REPORT_OPTIONS, RUN_HELP, ReportSettings
from glueq.terminal import say


def main(arguments: Sequence[str]) -> int:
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

    from glueq.reporting import make_report

    data = make_report(runs, flags | {"out": out})
    if own.json:
        say(json.dumps(data(), allow_nan=False))
    for written in filter(None, (out, own.export)):
        say(f"Wrote {written}", sys.stderr if own.json else sys.stdout)
    return 0
