"""The tabular agent's section. Its own defaults are Simão, Suilen and Jansen's (2023)."""

from typing import Annotated

from glueq.agent.config import AgentSettings, Offline, TablePolicy, TestEpsilon
from glueq.common.errors import BadInputError
from glueq.common.settings import about

TABULAR = "tabular"

PLAY_POLICY = "play_policy"
"""Begins the message that starts an evaluation of the `final` or the `behaviour` policy."""

RETURN_METRIC = "discounted_return"

_LEAST_OFFLINE_BETA = 1e-9


class SpibbSettings(Offline, frozen=True):
    """Safe policy improvement with baseline bootstrapping."""

    spibb_count: Annotated[
        int, about("SPIBB's N∧: an action seen less often in a state keeps its probability", ge=0)
    ] = 20


class TabularSettings(AgentSettings, frozen=True):
    """Q-learning in a finite-state controller."""

    topic = "tabular"

    discount: float = 0.99
    learning_rate: float = 2.5e-4
    epsilon_start: float = 1.0
    test_epsilon: TestEpsilon = 0.05
    memory_length: Annotated[
        int, about("observations remembered, beside the current one", ge=0, le=16)
    ] = 1
    decay_rate: Annotated[
        float, about("α and ε are their first values × exp(−this × episodes)", ge=0)
    ] = 0.002
    policy: TablePolicy = TablePolicy()
    evaluation_episodes: Annotated[
        int, about("episodes that score each exported policy", ge=1, le=10**7)
    ] = 10_000
    average_window: Annotated[int, about("episodes in the figure's moving average", ge=1)] = 250
    data: SpibbSettings | None = None

    def __post_init__(self) -> None:
        if self.data and self.policy.softmax_beta < _LEAST_OFFLINE_BETA:
            raise BadInputError(
                "--offline stores its policy as a table's softmax, so --softmax-beta must be at "
                f"least {_LEAST_OFFLINE_BETA:g}"
            )
        if self.learning_rate > 1:
            raise BadInputError("--learning-rate is the tabular agent's first α, so at most 1")

    def first_rates(self) -> tuple[float, float]:
        return self.learning_rate, self.discount
