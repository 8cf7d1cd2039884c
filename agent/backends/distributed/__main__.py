"""A learner that the agent started. It is given: folder, learners, rank, then SETTING=SPEC."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from glueq.common.isolation import hidden_arguments
from glueq.common.stopping import StopRequest


def _end_with_agent(pipe: int, folder: str) -> None:
    os.read(pipe, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(folder: str, size: str, rank: str, *parts: str) -> None:
    """Serve as one rank until the agent is gone."""
    # A job scheduler signals every process, and the run needs this one until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    pipe = os.dup(0)  # off standard input, where users' code might read it
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_agent, args=(pipe, folder), daemon=True).start()

    # Only now, since importing torch takes seconds.
    from glueq.agent.backends.distributed.rendezvous import Place
    from glueq.agent.backends.distributed.worker import WorkerRank

    sources = dict(each.split("=", 1) for each in parts)
    place = Place.in_folder(Path(folder), int(size))
    WorkerRank(place, int(rank), int(rank), sources).serve(StopRequest())


if __name__ == "__main__":
    arguments = sys.argv[1:]
    with hidden_arguments():
        main(*arguments)
