"""The calls that an environment answers. Inheriting from this class is optional."""

from rlglue.types import Action, Observation, Reward_observation_terminal


class Environment:
    def env_init(self) -> str:
        """Returns the task spec."""
        raise NotImplementedError(f"{type(self).__name__} has no env_init")

    def env_start(self) -> Observation:
        raise NotImplementedError(f"{type(self).__name__} has no env_start")

    def env_step(self, action: Action) -> Reward_observation_terminal:
        raise NotImplementedError(f"{type(self).__name__} has no env_step")

    def env_cleanup(self) -> None:
        pass

    def env_message(self, message: str) -> str | None:
        return None
