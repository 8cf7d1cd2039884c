"""DDPG's own settings. It shares the network's, the optimizer's and replay's with Q-learning."""

from typing import Annotated, Literal

from glueq.agent.schedules import Schedule, read_schedule
from glueq.common.settings import Settings, about


class DdpgSettings(Settings, frozen=True):
    """DDPG"""

    action_noise: Annotated[
        Literal["gaussian", "ornstein-uhlenbeck"], about("what is added to actions in training")
    ] = "gaussian"
    noise_scale: Annotated[
        str, about("the action noise's σ, where actions span −1 to 1: a schedule")
    ] = "0.1"
    twin_critics: Annotated[bool, about("targets take the lesser of two critics (TD3)")] = False
    actor_delay: Annotated[
        int, about("critic updates for each of the actor and the targets (TD3: 2)", ge=1)
    ] = 1
    target_noise: Annotated[
        float, about("σ of the noise on the targets' actions (TD3: 0.2)", ge=0, le=10)
    ] = 0.0

    def __post_init__(self) -> None:
        self.noise_scales()

    def noise_scales(self) -> Schedule:
        return read_schedule(self.noise_scale, "--noise-scale", 10)
