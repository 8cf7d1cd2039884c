"""DDPG's section."""

from typing import Annotated, Literal

from glueq.agent.config import NetworkAgentSettings, OwnAddon, OwnAuxiliaryLoss, TargetTau
from glueq.agent.replay.config import ReplaySettings, UpdateSettings
from glueq.common.errors import BadInputError
from glueq.common.schedules import Schedule
from glueq.common.settings import about

DDPG = "ddpg"


class DdpgSettings(NetworkAgentSettings, frozen=True):
    """DDPG, with TD3's three changes as switches."""

    topic = "ddpg"

    replay: ReplaySettings = ReplaySettings()
    updates: UpdateSettings = UpdateSettings()
    target_tau: TargetTau = 0.0
    action_noise: Annotated[
        Literal["gaussian", "ornstein-uhlenbeck"], about("what is added to actions in training")
    ] = "gaussian"
    noise_scale: Annotated[
        Schedule, about("the action noise's σ, where actions span −1 to 1", ge=0, le=10)
    ] = Schedule.constant(0.1)
    twin_critics: Annotated[bool, about("targets take the lesser of two critics (TD3)")] = False
    actor_delay: Annotated[
        int, about("critic updates for each of the actor and the targets (TD3: 2)", ge=1)
    ] = 1
    target_noise: Annotated[
        float, about("σ of the noise on the targets' actions (TD3: 0.2)", ge=0, le=10)
    ] = 0.0
    own_auxiliary_loss: OwnAuxiliaryLoss | None = None
    own_addon: OwnAddon | None = None

    def __post_init__(self) -> None:
        if not self.target_tau:
            raise BadInputError("--agent ddpg has soft targets, so --target-tau must be above 0")
