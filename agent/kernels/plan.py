"""Writing programs for the kernels: their memory, their tables of offsets and their instructions.

A program names memory by slots, whose addresses it is given when it runs. So one program serves
every network of the same shape, and holds no state.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from glueq.agent.kernels.library import Library
from glueq.agent.kernels.sizes import INSTRUCTION_WORDS, SCRATCH_SLOT, SLOT_BITS
from glueq.agent.kernels.views import Region, View, offsets

CONSTANTS_SLOT, SHARED_SLOT, KEPT_SLOT, FIRST_ARGUMENT_SLOT = range(SCRATCH_SLOT + 1, 6)

_LINE_BYTES = 64
_LEAST_SHARED_WORK = 400_000  # multiplications in a stage, below which other threads only delay it
_MOST_OFFSET = np.iinfo(np.int32).max


class Program:
    """The finished instructions of one pass, in the form that `source/threads.py` reads."""

    def __init__(self, plan: "Plan", stages: list[list[list[int]]]) -> None:
        self.library, self.constants = plan.library, plan.constants
        self.scratch_bytes, self.shared_bytes = plan.most[SCRATCH_SLOT], plan.most[SHARED_SLOT]
        self.is_parallel = any(len(tasks) > 1 for tasks in stages)
        self.multiplications = plan.multiplications
        starts: list[int] = []
        entries: list[int] = []
        at = 2 + sum(3 + len(tasks) for tasks in stages)
        for tasks in stages:
            starts.append(2 + len(stages) + len(entries))
            ends = list(itertools.accumulate(map(len, tasks), initial=at))
            entries += len(tasks), *ends
            at = ends[-1]
        code = (word for tasks in stages for task in tasks for word in task)
        self.words = np.array([self.scratch_bytes, len(stages), *starts, *entries, *code], np.int64)
        self.address: int = self.words.ctypes.data
        self.constants_address: int = self.constants.ctypes.data


class Plan:
    """It takes down stages of tasks, and `finish` makes a program of those since the last one.

    Memory is of three kinds. `scratch` is one task's, `shared` is one program's, and `kept` lasts
    from a forward pass to its backward pass.
    """

    def __init__(self, library: Library) -> None:
        self.library, self.lanes = library, library.lanes
        self.constants = np.zeros(0, np.uint8)
        self.most = dict.fromkeys((SCRATCH_SLOT, SHARED_SLOT, KEPT_SLOT), 0)
        self.multiplications = 0
        self._used = dict(self.most)
        self._next_slot = FIRST_ARGUMENT_SLOT
        self._constants = bytearray()
        self._known: dict[Hashable, View] = {}
        self._stages: list[list[list[int]]] = []

    def argument(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, item_bytes: int = 4
    ) -> View:
        """Return the next of the arrays that the program's caller passes."""
        view = View(Region(self._next_slot, 0, 0), shape, strides, item_bytes)
        items = 1 + sum((n - 1) * stride for n, stride in zip(shape, view.strides, strict=True))
        view.region = Region(self._next_slot, 0, items * item_bytes)
        self._next_slot += 1
        return view

    def scratch(self, *shape: int, item_bytes: int = 4) -> View:
        return self._allocate(SCRATCH_SLOT, shape, item_bytes)

    def shared(self, *shape: int, item_bytes: int = 4) -> View:
        return self._allocate(SHARED_SLOT, shape, item_bytes)

    def kept(self, *shape: int, item_bytes: int = 4) -> View:
        return self._allocate(KEPT_SLOT, shape, item_bytes)

    def constant(self, key: Hashable, make: Callable[[], np.ndarray]) -> View:
        """Return the array that `make` gives. It is made once for each key."""
        if key not in self._known:
            array = make()
            region = Region(CONSTANTS_SLOT, len(self._constants), array.nbytes)
            self._constants += array.tobytes() + bytes(-array.nbytes % _LINE_BYTES)
            self._known[key] = View(region, array.shape, item_bytes=array.itemsize)
        return self._known[key]

    def floats(self, *values: float) -> View:
        return self.constant(values, lambda: np.array(values, np.float32))

    def zeros(self, count: int) -> View:
        return self.constant(("zeros", count), lambda: np.zeros(count, np.float32))

    def table(self, view: View, first: int = 0, stop: int | None = None) -> View:
        """Return the offsets along some of a view's axes. They are as safe as the view is."""
        shape, strides = view.shape[first:stop], view.strides[first:stop]
        return self.constant(("table", shape, strides), lambda: _as_table(offsets(shape, strides)))

    def places(self, view: View, key: Hashable, pick: Callable[[np.ndarray], np.ndarray]) -> View:
        """Return the table that `pick` makes from the offsets of the view's rows, or of −1.

        A row is a run along the last axis. Any other entry is refused.
        """

        def make() -> np.ndarray:
            rows = offsets(view.shape[:-1], view.strides[:-1])
            picked = pick(rows)
            if not np.isin(picked[picked != -1], rows).all() or rows.min() < 0:
                raise IndexError(f"a kernel's table leaves its array of shape {view.shape}")
            return _as_table(picked).reshape(picked.shape)

        return self.constant((key, view.shape, view.strides), make)

    def emit(self, kernel: str, *arguments: View | int) -> None:
        """Add a call to the current task."""
        words = [self.library.address(kernel)]
        for each in arguments:
            if isinstance(each, View):
                words.append(each.region.slot << SLOT_BITS | each.start_bytes())
            else:
                assert 0 <= each < 1 << SLOT_BITS
                words.append(each)
        self._stages[-1][-1] += words + [0] * (INSTRUCTION_WORDS - len(words))

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        """Its tasks may run in any order, or at once. It ends before the next stage begins."""
        self._stages.append([])
        before = self.multiplications
        yield
        tasks = [each for each in self._stages.pop() if each]
        if len(tasks) > 1 and self.multiplications - before >= _LEAST_SHARED_WORK:
            self._stages.append(tasks)
        elif self._stages and len(self._stages[-1]) == 1:
            self._stages[-1][0] += itertools.chain(*tasks)
        else:
            self._stages.append([list(itertools.chain(*tasks))])

    @contextlib.contextmanager
    def task(self) -> Iterator[None]:
        self._stages[-1].append([])
        with self.temporaries():
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """A stage of one task."""
        with self.stage(), self.task():
            yield

    @contextlib.contextmanager
    def temporaries(self) -> Iterator[None]:
        """The scratch memory that the block takes is used again after it, while it is cached."""
        before = self._used[SCRATCH_SLOT]
        yield
        self._used[SCRATCH_SLOT] = before

    def finish(self) -> Program:
        room = np.zeros(len(self._constants) + _LINE_BYTES, np.uint8)
        self.constants = room[-room.ctypes.data % _LINE_BYTES :][: len(self._constants)]
        self.constants[:] = np.frombuffer(self._constants, np.uint8)
        program, self._stages, self.multiplications = Program(self, self._stages), [], 0
        self._used[SHARED_SLOT] = self.most[SHARED_SLOT] = self.most[SCRATCH_SLOT] = 0
        return program

    def _allocate(self, slot: int, shape: Sequence[int], item_bytes: int) -> View:
        region = Region(slot, self._used[slot], math.prod(shape) * item_bytes)
        self._used[slot] += region.size_bytes + -region.size_bytes % _LINE_BYTES
        self.most[slot] = max(self.most[slot], self._used[slot])
        return View(region, shape, item_bytes=item_bytes)


def spaced(allocate: Callable[..., View], rows: int, *shape: int) -> View:
    """Return an array whose rows lie an odd number of cache lines apart.

    Rows that lay a power of two apart would compete for one set of the cache.
    """
    size, line = math.prod(shape), _LINE_BYTES // 4
    return allocate(rows, (-(-size // line) | 1) * line)[:, :size].split(1, *shape)


def _as_table(places: np.ndarray) -> np.ndarray:
    if np.abs(places).max() > _MOST_OFFSET:
        raise IndexError("an array is too large for a kernel's table")
    return places.astype(np.int32).ravel()
