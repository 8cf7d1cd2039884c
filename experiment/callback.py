"""`glueq.Callback`, and what its hooks are given. It is light, since `import glueq` loads it."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from glueq.storage.network_file import NetworkFile


class ReplaySample(NamedTuple):
    """Transitions of one step each, as NumPy arrays with the batch on the first axis.

    A space with parts gives a dictionary or tuple of arrays.
    """

    observations: Any  # stacks, where the agent stacks frames; an image is as the network reads it
    actions: Any
    rewards: Any  # clipped, where the run clips them
    next_observations: Any
    terminal: Any  # where the future is worth nothing: so not where an episode was truncated


@dataclasses.dataclass
class Progress:
    """How far training has got. Counts are totals over all copies.

    `load_policy`, `load_network` and `load_module` take it, and copy the agent's present network.
    """

    metrics: Callable[[], dict[str, float]] = dataclasses.field(repr=False)  # asks the agent
    _sample: Callable[[int, int], ReplaySample | None] = dataclasses.field(repr=False)
    _network: "Callable[[], NetworkFile | None]" = dataclasses.field(repr=False)
    epoch: int = 0
    step: int = 0
    frames: int = 0
    episodes: int = 0
    seconds: float = 0.0
    stopping: bool = False

    def stop(self) -> None:
        """End the run once this round is over. It is saved, and can be resumed."""
        self.stopping = True

    def sample_replay(self, count: int, seed: int | None = None) -> ReplaySample | None:
        """Draw uniformly from the replay buffer, by `seed` or else by the step.

        None while the buffer is empty, and for an agent that has none.
        """
        return self._sample(count, self.step if seed is None else seed)


@dataclasses.dataclass(frozen=True)
class Step:
    copy: int
    action: Any
    reward: float
    observation: Any  # the one that followed
    terminal: bool
    cut_off: bool


@dataclasses.dataclass(frozen=True)
class Episode:
    copy: int
    score: float
    steps: int
    frames: int


class Callback:
    """Override any of these. Steps and episodes are those of training, not of tests.

    Add `get_state()` and `set_state(state)`, with plain data, to be saved in checkpoints.
    """

    def on_training_start(self, progress: Progress) -> None:
        """Called again by a resumed run."""

    def on_epoch_start(self, progress: Progress) -> None:
        pass

    def on_episode_start(self, progress: Progress, copy: int) -> None:
        pass

    def on_step(self, progress: Progress, step: Step) -> None:
        pass

    def on_episode_end(self, progress: Progress, episode: Episode) -> None:
        pass

    def on_epoch_end(self, progress: Progress, result: dict[str, Any] | None) -> None:
        """`result` is the epoch's row of `results.csv`, or None if it had no test."""

    def on_training_end(self, progress: Progress) -> None:
        """Not called where a signal or an error ends the run."""
