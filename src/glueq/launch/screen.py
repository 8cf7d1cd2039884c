"""The window in which `--display-screen` shows an environment."""

import contextlib
from collections.abc import Iterator

from glueq.experiment.settings import OutputSettings
from glueq.experiment.visualisation import Screen
from glueq.glue.roles import BatchEnvironment


@contextlib.contextmanager
def open_screen(output: OutputSettings, environment: BatchEnvironment) -> Iterator[Screen | None]:
    """The window of `--display-screen`, or None without that flag."""
    if not output.display_screen:
        yield None
        return
    from glueq.analysis.window import Window

    with Window("glueq") as window:
        yield Screen(environment, window.show)
