"""The generators of `np.random` and `random`, which users' code may draw from."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np


def state() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


@contextlib.contextmanager
def kept() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def fixed() -> Iterator[None]:
    """So that using them does not hide any other cause of a difference."""
    with kept():
        np.random.seed(12345)
        random.seed(12345)
        yield
