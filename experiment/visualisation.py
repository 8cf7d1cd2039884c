"""Pictures of a run: a window on one copy, and a video of each test's best game."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator

import numpy as np
import zstandard

from glueq.glue.machine import VectorStep
from glueq.glue.messages import Call, State
from glueq.glue.roles import BatchEnvironment

MAX_KEPT_BYTES = 128 * 2**20  # of compressed pictures, over all the games of a test

_SCREEN_SECONDS = 1 / 60
_NO_PICTURE = "{} has nothing to show: the environment draws no picture, and observes none"


@dataclasses.dataclass
class Screen:
    """Shows a copy at most 60 times a second, until `show` says that its window has closed."""

    environment: BatchEnvironment
    show: Callable[[np.ndarray], bool]
    notice: Callable[[str], None]
    _due_at: float = -math.inf

    def update(self, copy: int) -> None:
        if time.monotonic() < self._due_at:
            return
        picture = self.environment.render(copy)
        if picture is None:
            self.notice(_NO_PICTURE.format("--display-screen"))
        is_open = picture is not None and self.show(picture)
        self._due_at = time.monotonic() + _SCREEN_SECONDS if is_open else math.inf


@dataclasses.dataclass
class Clip:
    """A game's pictures, compressed. Past its share of memory, every second one is dropped."""

    pictures: list[tuple[tuple[int, ...], bytes]] = dataclasses.field(default_factory=list)
    size_bytes: int = 0
    rounds: int = 0
    rounds_a_picture: int = 1
    score: float = -math.inf

    def add(self, picture: np.ndarray, max_bytes: int) -> None:
        packed = zstandard.compress(picture.tobytes(), level=1)
        self.pictures.append((picture.shape, packed))
        self.size_bytes += _cost_bytes(packed)
        if self.size_bytes > max_bytes and len(self.pictures) > 2:
            self.pictures, self.rounds_a_picture = self.pictures[::2], 2 * self.rounds_a_picture
            self.size_bytes = sum(_cost_bytes(packed) for _, packed in self.pictures)

    def __len__(self) -> int:
        return len(self.pictures)

    def __iter__(self) -> Iterator[np.ndarray]:
        for shape, packed in self.pictures:
            yield np.frombuffer(zstandard.decompress(packed), np.uint8).reshape(shape)


class BestEpisodeVideo:
    """Films every game of a test, since any may turn out best. `write` is given the winner."""

    def __init__(
        self,
        environment: BatchEnvironment,
        test_copies: int,
        write: Callable[[int, Clip], None],
        notice: Callable[[str], None],
    ) -> None:
        self._environment = environment
        self._write, self._notice = write, notice
        self._reel_bytes = MAX_KEPT_BYTES // (test_copies + 1)
        self._reels: dict[int, Clip] = {}  # by copy
        self._best = Clip()
        self._has_looked = False

    def look_once(self, copy: int) -> None:
        """So that an environment that cannot draw says so at once, and not an epoch later."""
        if not self._has_looked:
            self._has_looked = True
            if self._environment.render(copy) is None:
                self._notice(_NO_PICTURE.format("--keep-video"))

    def add(self, played: VectorStep) -> None:
        scores = {game.copy: game.score for game in played.finished}
        for copy, call in zip(played.copies, played.asked.calls, strict=True):
            if call == Call.START or copy not in self._reels:
                self._reels[copy] = Clip()
            reel = self._reels[copy]
            is_due = reel.rounds % reel.rounds_a_picture == 0 or copy in scores
            if is_due and (picture := self._environment.render(copy)) is not None:
                reel.add(picture, self._reel_bytes)
            reel.rounds += 1
            if copy in scores:
                reel.score = scores[copy]
                self._best = max(self._best, self._reels.pop(copy), key=lambda each: each.score)

    def end_test(self, epoch: int) -> None:
        best, self._best = self._best, Clip()
        if best.pictures:
            self._write(epoch, best)

    def get_state(self) -> State:
        reels = {copy: vars(reel) for copy, reel in self._reels.items()}
        return {"best": vars(self._best), "reels": reels}

    def set_state(self, state: State) -> None:
        self._best = Clip(**state["best"])
        self._reels = {copy: Clip(**reel) for copy, reel in state["reels"].items()}


def _cost_bytes(packed: bytes) -> int:
    """No picture counts as less than this, so that a checkpoint can hold them all one by one."""
    return max(len(packed), 2048)
