"""Remarks for the user go to the `glueq` logger. A role collects those that must travel."""

import contextlib
import contextvars
import logging
import sys
import warnings
from collections.abc import Iterator

logger = logging.getLogger("glueq")

_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("kept", default=None)


@contextlib.contextmanager
def collected_notices() -> Iterator[list[str]]:
    """What this thread logs meanwhile goes into the list, and to no handler."""
    notices: list[str] = []
    token = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def notices_as_warnings() -> Iterator[None]:
    """For the calls of the Python API that have no display."""
    with collected_notices() as notices:
        yield
    for text in notices:
        warnings.warn(text, stacklevel=5)


def _is_for_handlers(record: logging.LogRecord) -> bool:
    if (notices := _collected.get()) is not None:
        notices.append(record.getMessage())
    return notices is None


class _ToStandardError(logging.Handler):
    """It looks the stream up each time, since a live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"glueq: {record.getMessage()}", file=sys.stderr)


logger.propagate = False
logger.addHandler(_ToStandardError())
logger.addFilter(_is_for_handlers)
