"""What the built-in agents do alike: answer messages, and save their parts."""

import abc
import contextlib

from glueq.glue.messages import Restored, Snapshot, State
from glueq.glue.roles import BatchAgent, Stateful


class SavedAgent(BatchAgent, abc.ABC):
    def __init__(self) -> None:
        self.resources = contextlib.ExitStack()
        self.testing = False
        self.learns = self.explores = True  # outside tests, until a message freezes either

    @abc.abstractmethod
    def stateful_parts(self) -> dict[str, Stateful]: ...

    def message(self, text: str) -> str:
        """deep_q_rl's messages, and the freezes of RL-Glue's sample agents.

        Whoever writes the run folder acts on `finish_epoch`.
        """
        match text.split():
            case ["freeze" | "unfreeze" as verb, "learning"]:
                self.learns = verb == "unfreeze"
                return f"message understood, policy {'un' * self.learns}frozen"
            case ["freeze" | "unfreeze" as verb, "exploring"]:
                self.explores = verb == "unfreeze"
                return f"message understood, exploring {'un' * self.explores}frozen"
            case ["start_testing"]:
                self.testing = True
            case ["finish_testing", *_]:
                self.testing = False
            case ["episode_end"] | ["finish_epoch", *_]:
                pass  # the next start closes an episode that was cut off
            case _:
                return f"glueq's agent does not know the message {text!r:.100}"
        return ""

    def cleanup(self) -> None:
        self.testing = False
        self.resources.close()

    def save(self) -> Snapshot:
        state = {name: part.get_state() for name, part in self.stateful_parts().items()}
        return Snapshot(state | {"testing": {"now": self.testing}})

    def restore(self, state: State) -> Restored:
        for name, part in self.stateful_parts().items():
            part.set_state(state[name])
        self.testing = state["testing"]["now"]
        return Restored()
