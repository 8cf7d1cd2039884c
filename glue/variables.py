"""Environment variables for a library that takes its settings from them."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[dict[str, str | None]]:
    """Yields what they were, which is put back afterwards. None is a variable that was unset."""
    originals = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield originals
    finally:
        for name, value in originals.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
