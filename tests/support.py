"""Running glueq as users do, and reading what it leaves behind."""

import contextlib
import csv
import hashlib
import logging
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import psutil

from glueq.common.notices import logger

ROOT = Path(__file__).parent.parent
GLUEQ = [sys.executable, "-P", "-m", "glueq"]

# Runs of a second or two.
TINY = {"epochs": 2, "steps_per_epoch": 200, "test_length": 20, "replay_start_size": 50}
CATCH = TINY | {"env": "glueq/Catch-v0", "max_history": 1000}
TINY_ATARI = TINY | {
    "steps_per_epoch": 64,
    "replay_start_size": 96,
    "max_history": 1000,
    "batch_size": 4,
    "num_envs": 2,
    "test_envs": 1,
    "test_frame_cap": 100,
    "threads": 1,
}


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def run_glueq(*arguments, timeout=240, **options):
    """Run a command to its end, in the current folder."""
    command = [*GLUEQ, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def train_in_process(**settings):
    """The quick way to a run: no process has to import torch again."""
    import glueq

    return glueq.train(**{"transport": "in-process", "quiet": True} | settings)


@contextlib.contextmanager
def started(*arguments, program=GLUEQ, **options):
    """A command in the background. It and all its descendants are gone afterwards."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([*program, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                if process.poll() is None:
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
            process.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def processes_in(folder):
    """The live processes, other than this one, whose working folder this is."""
    return [
        process
        for process in psutil.process_iter(["cwd", "status"])
        if process.info["cwd"] == str(folder)
        and process.pid != os.getpid()
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def weights_digest(network_path):
    weights = pickle.loads(Path(network_path).read_bytes())["weights"]
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()


def outcome(run):
    """All of a run that its seed fixes: every network, and the logs without their clocks."""
    run = Path(run)
    return {path.name: weights_digest(path) for path in run.glob("network_*.pkl")} | {
        path.name: [row | {"seconds": None} for row in read_csv(path)] for path in run.glob("*.csv")
    }


@contextlib.contextmanager
def logged(messages=None):
    """Yields a list that gets each message of glueq's logger, from any thread."""
    messages, handler = [] if messages is None else messages, logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
