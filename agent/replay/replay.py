"""A history, its sampler and its hold-out states, put together from a run's settings."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from glueq.agent.networks.stacks import Stacks
from glueq.agent.replay.history import History, Records, Transitions
from glueq.agent.replay.hold_out import HoldOut
from glueq.agent.replay.memory import frame_fields, replay_budget
from glueq.agent.replay.sampling import Draw, PrioritisedSampler, UniformSampler
from glueq.agent.settings import LearnerSettings, ReplaySettings
from glueq.glue.messages import State
from glueq.glue.roles import Stateful
from glueq.glue.seeding import generator
from glueq.storage.architecture import Architecture


class Replay:
    """Actions are kept as numbers or, with `real_actions`, as a real for each of the outputs."""

    def __init__(
        self,
        architecture: Architecture,
        settings: Mapping[str, Any],
        copies: int,
        seed: int,
        real_actions: bool = False,
    ) -> None:
        self.settings = own = ReplaySettings.take_from(settings)
        self._learning, self._seed = LearnerSettings.take_from(settings), seed
        self._fields = fields = frame_fields(architecture, own)
        action_reals = architecture.actions if real_actions else 0
        self._budget = replay_budget(architecture, own, real_actions)
        sizes = copies, own.max_history, architecture.history_frames, self._learning.n_step
        self.history = History(fields, *sizes, action_reals)
        random = generator(seed, "replay")
        self.sampler = UniformSampler(self.history, random)
        if own.replay == "prioritised":
            self.sampler = PrioritisedSampler(self.history, random, own.priority_exponent)
        self._importance_exponents = own.importance_exponents()
        self._hold_out = HoldOut(fields, architecture.history_frames)

    def append(self, records: Records) -> None:
        self.history.append(records)
        self.sampler.note_appended(records.copies)

    def draw(self, samples: int, batches: int, step: int) -> Draw | None:
        """Batches end to end, or None while there is no whole transition."""
        return self.sampler.draw(samples, batches, self._importance_exponents(step))

    def transitions(self, draw: Draw, reward_scale: float) -> Transitions:
        transitions = self.history.transitions(draw.copies, draw.positions, self._learning.discount)
        transitions.returns /= reward_scale
        transitions.weights = draw.weights
        return transitions

    def hold_out_q(self, values: Callable[[Stacks], np.ndarray]) -> float | None:
        if not self._hold_out.drawn:
            self._hold_out.draw(self.history, generator(self._seed, "hold-out"))
        return self._hold_out.mean_best_q(values) if self._hold_out.drawn else None

    def reason_to_stop(self) -> str:
        return self._budget.reason_to_stop(self.history.size_bytes)

    def chunk_names(self) -> list[str]:
        return [f"replay/{block}" for block in self.history.whole_blocks()] + [
            f"hold-out/{part}" for part in self._hold_out.parts()
        ]

    def dump_chunk(self, name: str) -> State:
        owner, _, part = name.partition("/")
        return (self.history.dump_block if owner == "replay" else self._hold_out.dump_part)(part)

    def load_chunk(self, name: str, content: State) -> None:
        owner, _, part = name.partition("/")
        (self.history.load_block if owner == "replay" else self._hold_out.load_part)(part, content)

    def get_state(self) -> State:
        return {name: part.get_state() for name, part in self._stateful_parts().items()}

    def set_state(self, state: State) -> None:
        for name, part in self._stateful_parts().items():
            part.set_state(state[name])

    def _stateful_parts(self) -> dict[str, Stateful]:
        return {"history": self.history, "sampler": self.sampler, "hold_out": self._hold_out}
