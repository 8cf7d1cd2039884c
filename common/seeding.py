"""Random generators. glueq's derive only from the run's seed, a purpose and an `env_id`."""

import contextlib
import json
import pickle
import random
import zlib
from collections.abc import Iterator

import numpy as np


def generator(seed: int, purpose: str, env_id: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), env_id])


def generator_state(source: np.random.Generator) -> str:
    # As text, because its 128-bit integers fit in no message field.
    return json.dumps(source.bit_generator.state)


def set_generator_state(target: np.random.Generator, state: str) -> None:
    target.bit_generator.state = json.loads(state)


def global_state() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


@contextlib.contextmanager
def global_state_kept() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def global_state_fixed() -> Iterator[None]:
    """So that using them does not hide any other cause of a difference."""
    with global_state_kept():
        np.random.seed(12345)
        random.seed(12345)
        yield
