"""What agents, environments and experiments hand one another."""

from glueq.glue.classic.python_codec import Action, Observation, RL_Abstract_Type

__all__ = [
    "Action",
    "Observation",
    "Observation_action",
    "RL_Abstract_Type",
    "Reward_observation_action_terminal",
    "Reward_observation_terminal",
]


class Observation_action:
    def __init__(
        self, theObservation: Observation | None = None, theAction: Action | None = None
    ) -> None:
        self.o = Observation() if theObservation is None else theObservation
        self.a = Action() if theAction is None else theAction


class Reward_observation_terminal:
    def __init__(
        self,
        reward: float | None = None,
        theObservation: Observation | None = None,
        terminal: int | None = None,
    ) -> None:
        self.r = 0.0 if reward is None else reward
        self.o = Observation() if theObservation is None else theObservation
        self.terminal = False if terminal is None else terminal


class Reward_observation_action_terminal(Reward_observation_terminal):
    def __init__(
        self,
        reward: float | None = None,
        theObservation: Observation | None = None,
        theAction: Action | None = None,
        terminal: int | None = None,
    ) -> None:
        super().__init__(reward, theObservation, terminal)
        self.a = Action() if theAction is None else theAction
