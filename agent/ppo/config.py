"""PPO's section."""

from typing import Annotated

from glueq.agent.config import (
    BatchSize,
    CoreSettings,
    NetworkAgentSettings,
    OwnAddon,
    OwnAuxiliaryLoss,
    TestPolicy,
)
from glueq.common.settings import about

PPO = "ppo"


class PpoSettings(NetworkAgentSettings, frozen=True):
    """Proximal policy optimisation."""

    topic = "ppo"

    core: CoreSettings | None = None
    batch_size: BatchSize = 32
    test_policy: TestPolicy = "final"
    rollout_steps: Annotated[
        int, about("steps gathered before each update phase", ge=1, le=10**7)
    ] = 1024
    rollout_passes: Annotated[int, about("PPO's epochs over each rollout", ge=1, le=1000)] = 4
    clip_ratio: Annotated[
        float, about("the objective ignores a probability's change beyond this share", gt=0)
    ] = 0.2
    gae_lambda: Annotated[float, about("the advantage estimate's λ", ge=0, le=1)] = 0.95
    standardise_advantages: Annotated[
        bool, about("scale each batch's advantages to mean 0 and deviation 1")
    ] = True
    entropy_bonus: Annotated[float, about("the weight of the policy's entropy", ge=0)] = 0.01
    value_weight: Annotated[float, about("the weight of the values' squared error", ge=0)] = 0.5
    clip_value: Annotated[
        float, about("the objective ignores a value's change beyond this; 0 for none", ge=0)
    ] = 0.0
    own_auxiliary_loss: OwnAuxiliaryLoss | None = None
    own_addon: OwnAddon | None = None
