"""The Arcade Learning Environment up to 0.5.1, as `ale -game_controller rlglue` shows itself."""

import numpy as np

from glueq.common import frames
from glueq.glue.classic.task_spec import Range, TaskSpec
from glueq.glue.classic.wire import Value, check_sizes
from glueq.glue.spaces import Discrete, Row

_RAM_BYTES = 128
_ROWS, _COLUMNS = 210, 160
_PALETTE_SIZES = (_RAM_BYTES + _ROWS * _COLUMNS, 0, 0)
_RGB_SIZES = (_RAM_BYTES + _ROWS * _COLUMNS * 3, 0, 0)
_TWO_PLAYERS = (Range(1, 0, 17), Range(1, 18, 35))
_SECOND_PLAYER_IDLE = 18

# `frames.to_grey` of the 128 NTSC colours, read off ale-py's screens. A pixel's low bit is unused.
_GREY_OF_PIXEL = np.frombuffer(
    bytes.fromhex(
        "004a6f8eaac0d6ec 405f7a94acc1d6e9 3f576e8396a7b8c7 3b556b8194a7b7c7"
        "2c445a6e8092a1b0 334a5f738495a4b2 273f556b7d8f9fae 16314960748899a9"
        "1129405568798999 203c556d8296a8ba 28455f788da2b6c8 2b4a657f97adc1d4"
        "2847627c93a9bdcf 294a68849db5cbdf 2f4f6b859db3c8dc 2f4f6b859db3c8dc"
    ),
    np.uint8,
).repeat(2)


def has_its_layout(spec: TaskSpec) -> bool:
    """Whether the task spec is the old ALE's: RAM and a screen, and a joystick or two."""
    actions = spec.actions
    one_index = actions.sizes == (1, 0, 0) and actions.ints[0].low == 0
    return spec.observations.sizes in (_PALETTE_SIZES, _RGB_SIZES) and (
        (actions.sizes == (2, 0, 0) and actions.ints == _TWO_PLAYERS)
        or (one_index and actions.ints[0].high in range(1, 19))
    )


class OldAle:
    """Turns the old ALE's observations into 84×84 frames, and actions into its joystick ints."""

    def __init__(self, spec: TaskSpec, resize_method: str) -> None:
        self._sizes = spec.observations.sizes
        self._resize_method = resize_method
        self._other_players = [_SECOND_PLAYER_IDLE] * (spec.actions.ints == _TWO_PLAYERS)
        # With one player, ALE itself declares an action too many, which repeats the first.
        has_phantom = not self._other_players and "Arcade Learning Environment" in spec.extra
        self.actions = Discrete(int(spec.actions.ints[0].high) + (not has_phantom))

    def read_observation(self, value: Value) -> Row:
        check_sizes(value, self._sizes, "environment's observation")
        pixels = value.ints[_RAM_BYTES:].astype(np.uint8)
        if self._sizes == _RGB_SIZES:
            grey = frames.to_grey(pixels.reshape(_ROWS, _COLUMNS, 3))
        else:
            grey = _GREY_OF_PIXEL.take(pixels).reshape(_ROWS, _COLUMNS)
        return {"": frames.resize(grey, self._resize_method)}

    def write_action(self, row: Row) -> Value:
        return Value(np.array([int(row[""]), *self._other_players]))
