"""The flags of `glueq record`. Nothing here is heavy."""

from typing import Annotated

from glueq.common.settings import Settings, about


class RecordSettings(Settings, frozen=True):
    """Recording"""

    out: Annotated[str, about("the file; play.demo by default")] = "play.demo"
    minari: Annotated[str, about("write this Minari data set instead, such as pong/expert-v0")] = ""
    append: Annotated[bool, about("add to that file or data set if it exists")] = False
    episodes: Annotated[int, about("games to play; by a network, one by default", ge=1)] | None = (
        None
    )
    steps: Annotated[int, about("stop after this many, even within a game", ge=1)] | None = None
    controls: Annotated[str, about("each key's action, as left=0,right=2,none=1")] = ""
    fps: Annotated[float, about("steps in a second at the keyboard", ge=0.1, le=1000)] | None = None
