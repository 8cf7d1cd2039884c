"""The record from which an Atari game in progress is played again, to restore it exactly.

The emulator's saved state leaves out its two frame buffers, whether a frame is half drawn, and
some games' counters. Playing the same frames again from an earlier state brings them back.
"""

from typing import NamedTuple

import ale_py
import numpy as np

from glueq.glue.messages import State

BEFORE_RESET = -1

_FRAMES_BETWEEN_MARKS = 256
# These keep a counter from the game's start that the emulator does not save, or saves rounded.
_PLAYED_AGAIN_WHOLE = ("chopper_command", "miniature_golf", "pitfall2", "video_cube")


class Mark(NamedTuple):
    frame: int  # of the record's codes, those played by then; or BEFORE_RESET
    emulator: bytes


class GameRecord:
    """Each frame's joystick code, and the emulator's state at the start and at two recent marks."""

    def __init__(self, ale: ale_py.ALEInterface, game: str) -> None:
        self._ale = ale
        self._adds_marks = game not in _PLAYED_AGAIN_WHOLE
        self.begin(0)

    def begin(self, frame: int) -> None:
        self.codes = bytearray()
        self._marks = [self._mark(frame)]

    def add(self, codes: list[int]) -> None:
        """Note frames that have just been played."""
        self.codes.extend(codes)
        if self._adds_marks and len(self.codes) - self._marks[-1].frame >= _FRAMES_BETWEEN_MARKS:
            self._marks[1:] = [*self._marks[1:][-1:], self._mark(len(self.codes))]

    def marks_to_try(self) -> list[Mark]:
        """The quickest first. The newest is too recent to have redrawn the screen."""
        return self._marks[-2::-1] or self._marks

    def get_state(self) -> State:
        return {
            "codes": np.array(self.codes, np.uint8),
            "marks": [[frame, np.frombuffer(state, np.uint8)] for frame, state in self._marks],
        }

    def set_state(self, state: State) -> None:
        self.codes = bytearray(state["codes"].tobytes())
        self._marks = [Mark(frame, emulator.tobytes()) for frame, emulator in state["marks"]]

    def _mark(self, frame: int) -> Mark:
        return Mark(frame, self._ale.cloneState().serialize())
