"""The arguments and replies of the glue's calls, the same on every transport.

A batch has one row for each copy of the environment that takes part, and its fields are
columns: lists, or arrays with the rows on the first axis.
"""

import enum
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from glueq.glue.spaces import Columns, Space

State: TypeAlias = dict[str, Any]
"""Plain data: dictionaries with string keys, lists, numbers, strings, bytes, None and arrays."""

ACTION_MASK = "action_mask"
"""The `info` column that says which actions are legal: booleans, rows × actions."""

Q_VALUES = "q_values"
"""The column of a frozen agent's `extras` that has each acting row's Q-values."""

RENDERS = "renders"
"""The key, beside the settings in an environment's init, that says `render` will be called."""


class Call(enum.IntEnum):
    START = 0
    STEP = 1
    END = 2  # a terminal state: the future is worth nothing
    CUT_OFF = 3  # a limit ended the episode: the future is unseen, but still worth something


class Applied(msgspec.Struct, frozen=True):
    """What an Atari environment did to its screens, which it sends grey and 84×84."""

    frame_skip: int
    frame_pooling: str
    resize_method: str


class Task(msgspec.Struct, frozen=True):
    """What an environment says about itself: the native form of RL-Glue's task spec."""

    kind: str  # "atari", "gymnasium" or "classic"
    name: str
    observations: Space
    actions: Space
    applied: Applied | None = None
    action_codes: tuple[int, ...] = ()  # the joystick code of each Atari action
    arguments: tuple[str, ...] = ()  # each --env-arg
    wrappers: tuple[str, ...] = ()  # each --wrapper
    single_instance: bool = False
    text: str | None = None  # a classic environment's own task spec
    watched_wrappers: tuple[str, ...] = ()  # those that may learn, whether named or built in


class AgentDescription(msgspec.Struct, frozen=True):
    name: str
    single_copy: bool = False
    classic: bool = False  # it reads task specs and classic values


class EnvironmentSetup(msgspec.Struct):
    settings: dict[str, Any]
    seed: int
    copies: list[int]  # all that this peer will be asked to play
    verbatim: bool = False  # the agent is classic, so a classic environment's values stay whole


class AgentSetup(msgspec.Struct):
    settings: dict[str, Any]
    seed: int
    task: Task
    training_copies: int  # 0 for an agent that only plays
    network: State | None = None  # the content of a network file to start from
    donor: State | None = None  # the same, to take the settings' `transfer_layers` from
    files: Columns = {}  # the bytes of those that `demonstrations` and `guide` name
    earlier_facts: dict[str, str | int] = {}  # the agent's report in the run being resumed


class AgentReport(msgspec.Struct):
    facts: dict[str, str | int] = {}  # what `auto` chose, and versions
    notices: list[str] = []


class EnvironmentCalls(msgspec.Struct):
    copies: list[int]
    calls: list[Call]  # START or STEP
    actions: Columns  # a row for each STEP


class Outcomes(msgspec.Struct):
    observations: Columns
    rewards: list[float]
    terminal: list[int]  # RL-Glue's flag: only 1 is terminal
    truncated: list[bool]
    life_lost: list[bool]
    frames: list[int]
    info: Columns = {}


class AgentCalls(msgspec.Struct):
    copies: list[int]
    calls: list[Call]
    observations: Columns
    rewards: list[float]
    life_lost: list[bool]
    info: Columns = {}

    def acting_rows(self) -> list[int]:
        """The rows that need an action."""
        step = Call.STEP
        return [row for row, call in enumerate(self.calls) if call <= step]


class Choices(msgspec.Struct):
    actions: Columns  # a row for each START and STEP
    extras: Columns = {}
    stop_reason: str = ""  # asks the experiment to save and stop


class ReplayQuery(msgspec.Struct):
    count: int
    seed: int


class ReplayColumns(msgspec.Struct):
    """Transitions of one step each. An observation is a stack, where the agent stacks frames."""

    observations: Columns
    actions: Columns
    rewards: np.ndarray
    next_observations: Columns
    terminal: np.ndarray


class Snapshot(msgspec.Struct):
    """A role's state. Bulk that never changes once made is only named, and fetched if it is new."""

    state: State
    chunks: list[str] = []


class Chunk(msgspec.Struct):
    name: str
    content: State


class Restored(msgspec.Struct):
    restarted_copies: list[int] = []  # those whose unfinished episode could not be brought back
    notices: list[str] = []


RoleName: TypeAlias = Literal["agent", "environment"]
