"""The global generators of `np.random`, `random` and torch, of which users' code gets its own set.

Torch's is its CPU generator, and counts only once something has imported torch.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import mtrand


def seed_global_generators(seed: int) -> None:
    """Seed the set that is in force. The seed is below 2**31."""
    np.random.seed(seed)
    random.seed(seed)
    if torch_generator := _torch_generator():
        torch_generator.manual_seed(seed + 2**31)  # with NumPy's seed, it has NumPy's numbers


def drop_spare_normal() -> None:
    """NumPy draws normals in pairs, and a change of sets loses the second. So must a replay."""
    mtrand.set_bit_generator(mtrand.get_bit_generator())


class GlobalGenerators:
    """One set of the three. It begins by taking back the set that is in force."""

    def __init__(self) -> None:
        self._next_word: int | None = None  # of Python's generator
        self._python: tuple[int, tuple[int, ...], float | None] = 0, (), None
        self.take_back()

    @classmethod
    def seeded(cls, seed: int) -> "GlobalGenerators":
        with global_generators_kept():
            mtrand.set_bit_generator(np.random.MT19937(0))
            seed_global_generators(seed)
            return cls()

    def put_in_force(self) -> None:
        mtrand.set_bit_generator(self._numpy)
        random.setstate(self._python)
        if self._torch is not None:
            _torch_generator().set_state(self._torch)

    def take_back(self) -> None:
        """Note how far the set has got. Some set must be put in force before the next draw."""
        self._numpy: Any = mtrand.get_bit_generator()
        # Reading Python's state takes half as long as a step of CartPole. One word shows if it has
        # been used, and that word is put back by lowering the state's last number, its position.
        word = random.getrandbits(32)
        if word != self._next_word or self._python[2] is not None:  # which is a spare normal
            version, words, spare_normal = random.getstate()
            self._python = version, (*words[:-1], words[-1] - 1), spare_normal
            self._next_word = word
        torch_generator = _torch_generator()
        self._torch = torch_generator and torch_generator.get_state()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with global_generators_kept():
            self.put_in_force()
            try:
                yield
            finally:
                self.take_back()

    def get_state(self) -> tuple[np.random.Generator, Any, np.ndarray | None]:
        torch_state = None if self._torch is None else self._torch.numpy()
        return np.random.Generator(self._numpy), self._python, torch_state

    def set_state(self, state: tuple[np.random.Generator, Any, np.ndarray | None]) -> None:
        numpy, self._python, torch_state = state
        self._numpy, self._next_word = numpy.bit_generator, None
        if torch_state is not None and _torch_generator():
            self._torch = sys.modules["torch"].from_numpy(torch_state.copy())

    def differs_from(self, other: "GlobalGenerators") -> bool:
        return self._as_bytes() != other._as_bytes()

    def _as_bytes(self) -> bytes:
        return pickle.dumps((self._numpy.state, *self.get_state()[1:]))


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """After a block that puts other sets in force, go back to the caller's."""
    callers = GlobalGenerators()
    try:
        yield
    finally:
        callers.put_in_force()


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
