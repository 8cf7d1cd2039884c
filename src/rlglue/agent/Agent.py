"""The calls that an agent answers. Inheriting from this class is optional."""

from rlglue.types import Action, Observation


class Agent:
    def agent_init(self, taskSpecification: str) -> None:
        pass

    def agent_start(self, observation: Observation) -> Action:
        raise NotImplementedError(f"{type(self).__name__} has no agent_start")

    def agent_step(self, reward: float, observation: Observation) -> Action:
        raise NotImplementedError(f"{type(self).__name__} has no agent_step")

    def agent_end(self, reward: float) -> None:
        pass

    def agent_cleanup(self) -> None:
        pass

    def agent_message(self, message: str) -> str | None:
        return None
