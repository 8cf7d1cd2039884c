"""The `glueq` command: picks the subcommand, and turns failures into exit statuses."""

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence

from glueq.common.errors import BadInputError, GlueqError, did_you_mean
from glueq.common.isolation import hidden_arguments, separate_folders
from glueq.common.terminal import say

COMMANDS = {
    "train": ("train", "train an agent: start and watch over the three processes"),
    "eval": ("play", "score a network on whole episodes"),
    "watch": ("play", "show a network at play, in a window or as a video"),
    "record": ("play", "save play, from the keyboard or a network, as demonstrations"),
    "plot": ("reports", "draw learning curves, or a figure of a network"),
    "report": ("reports", "write one HTML page on some runs"),
    "serve": ("deploy", "serve a network's actions to other programs"),
    "export": ("deploy", "write a network as ONNX"),
    "check-env": ("train", "check an environment, and say what to change"),
    "agent": ("roles", "run the agent alone"),
    "environment": ("roles", "run the environment alone"),
    "experiment": ("roles", "run the experiment alone"),
    "glue": ("roles", "stand in for rl_glue, for classic RL-Glue clients"),
    "sweep": ("sweep", "train arms × games × seeds, on Ray"),
    "keys": ("roles", "make keys for roles on other hosts"),
}
"""Each command's module here, which has `NAME_command(arguments)`, and its line in the help."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name, and return its exit status."""
    # Only torch computes enough to want threads. NumPy's would spin on the cores that it needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default an idle torch thread spins for milliseconds, on the core that the emulator needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # A role's own process has no paths to look after, and the user's threads may need the folder.
    is_role = arguments[:1] in (["agent"], ["environment"]) and "--classic" not in arguments
    try:
        with hidden_arguments(), contextlib.nullcontext() if is_role else separate_folders():
            return _dispatch(arguments)
    except GlueqError as error:
        say(f"glueq: {error}", sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:<13}{job}" for command, (_, job) in COMMANDS.items())
        say(f"usage: glueq COMMAND [flags]\n\n{listing}\n\nglueq COMMAND --help lists its flags.")
        return 0
    if name == "--version":
        from importlib import metadata

        say(f"glueq {metadata.version('glueq')}")
        return 0
    if name not in COMMANDS:
        suggestion = did_you_mean(name, COMMANDS) or "; glueq --help lists them"
        raise BadInputError(f"unknown command {name!r}{suggestion}")
    module = importlib.import_module(f"glueq.cli.{COMMANDS[name][0]}")
    command = getattr(module, f"{name.replace('-', '_')}_command")
    if name in ("train", "agent") and "TORCHELASTIC_RUN_ID" in os.environ:
        from glueq.cli import torchrun

        return torchrun.run(name, command, arguments[1:])
    return command(arguments[1:])
