"""The environment's settings. Outside Atari, only the frame skip applies."""

from typing import Annotated, Literal

from glueq.glue.settings import Settings, about


class AtariSettings(Settings, frozen=True):
    """Atari"""

    rom: Annotated[str, about("a bundled game's name, or the path of a ROM")] = "pong"
    game_mode: (
        Annotated[int, about("the game's variation, as the emulator numbers them", ge=0)] | None
    ) = None
    difficulty: Annotated[int, about("the console's difficulty switches", ge=0)] | None = None
    frame_skip: Annotated[
        int,
        about(
            "frames for which an action is held; in any other environment, 1 by default",
            ge=1,
            le=1000,
        ),
    ] = 4
    atari_observation: Annotated[
        Literal["screen", "ram", "both"], about("the screen, the console's 128 bytes, or both")
    ] = "screen"
    frame_pooling: Annotated[
        Literal["max", "average", "none"], about("how a step's last two frames are joined")
    ] = "max"
    resize_method: Annotated[Literal["crop", "scale"], about("how the screen becomes 84×84")] = (
        "scale"
    )
    max_start_nullops: Annotated[
        int, about("a game begins with 1 to this many idle frames", ge=0, le=1_000_000)
    ] = 30
    repeat_action_probability: Annotated[
        float, about("sticky actions: the chance that a frame keeps the last one's", ge=0, le=1)
    ] = 0.0
    action_set: Annotated[
        str, about("minimal, full, or joystick codes or names such as 0,1,3 or NOOP,FIRE,RIGHT")
    ] = "minimal"


GROUPS = (AtariSettings,)
