"""Random generators. glueq's derive only from the run's seed, a purpose and an `env_id`."""

import contextlib
import json
import pickle
import random
import zlib
from collections.abc import Iterator

import numpy as np


def generator(seed: int, purpose: str, env_id: int = 0) -> np.random.Generator:
    """The generator of one purpose, such as "game", in one environment of a run."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), env_id])


def generator_state(source: np.random.Generator) -> str:
    """A generator's state, as JSON text."""
    # As text, because its 128-bit integers fit in no message field.
    return json.dumps(source.bit_generator.state)


def set_generator_state(target: np.random.Generator, state: str) -> None:
    """Put a generator back to a `generator_state`."""
    target.bit_generator.state = json.loads(state)


def global_state() -> bytes:
    """The state of `np.random`'s and `random`'s global generators, for comparing."""
    return pickle.dumps((np.random.get_state(), random.getstate()))


@contextlib.contextmanager
def global_state_kept() -> Iterator[None]:
    """Put the global generators back, after the block, to where they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def global_state_fixed() -> Iterator[None]:
    """Seed the global generators for a block, so that they hide no other cause of a difference."""
    with global_state_kept():
        np.random.seed(12345)
        random.seed(12345)
        yield
