"""What the experiment tells whoever shows its progress."""

import dataclasses

from glueq.storage.logs import EpochRow


@dataclasses.dataclass(frozen=True)
class Status:
    epoch: int
    testing: bool
    step: int
    last_step: int
    frames: int
    recent_score: float | None
    last_step_is_estimate: bool = False
    test_steps: int = 0  # of the test that is under way
    test_games: int = 0  # that have ended in it


class Observer:
    def notice(self, text: str) -> None:
        pass

    def progress(self, status: Status) -> None:
        """Called a few times a second."""

    def tested(self, result: EpochRow) -> None:
        pass
