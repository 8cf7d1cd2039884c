"""What Q-learning adds to the replay buffer: demonstrations, tightening's bounds and future steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from glueq.agent.backends.frame_mirror import FrameMirror, mirror_if_it_fits
from glueq.agent.backends.queued import MOST_QUEUED_UPDATES, UpdateQueue
from glueq.agent.config import TighteningSettings
from glueq.agent.dqn.learner import QLearner
from glueq.agent.replay.buffer import ReplayBuffer
from glueq.agent.replay.demonstrations import DemonstrationMixer, mixed
from glueq.agent.replay.frame_buffer import Bounds, FrameBuffer, Records, Transitions
from glueq.agent.replay.samplers import Draw
from glueq.glue.messages import State
from glueq.glue.roles import Stateful
from glueq.glue.seeding import generator, generator_state, set_generator_state


class BoundSampler:
    def __init__(
        self,
        history: FrameBuffer,
        settings: TighteningSettings,
        discount: float,
        random: np.random.Generator,
    ) -> None:
        self._history, self._discount, self._random = history, discount, random
        self._count, self._reach = settings.tightening_bounds, settings.tightening_reach
        # Each step's discounted return to the end of its episode, once that end is terminal.
        self._episode_returns = np.full(history.slots, -np.inf, np.float32)
        self._first_positions = np.zeros(len(history.written), np.int64)

    def note_appended(self, records: Records) -> None:
        history, copies = self._history, records.copies
        newest = history.written[copies] - 1
        self._episode_returns[history.slot(copies, newest)] = -np.inf
        for copy, last in zip(copies[records.terminal], newest[records.terminal], strict=True):
            first = max(self._first_positions[copy], last - history.ring_records + 1)
            slots = history.slot(copy, np.arange(last, first - 1, -1))
            total = 0.0
            for slot, reward in zip(
                slots[1:], history.read("reward", slots).tolist(), strict=False
            ):
                total = self._episode_returns[slot] = reward + self._discount * total
        begins = records.starts | records.terminal
        self._first_positions[copies[begins]] = newest[begins]

    def around(self, copies: np.ndarray, positions: np.ndarray, reward_scale: float) -> Bounds:
        history, discount = self._history, self._discount
        arrays = {"episode_returns": self._episode_returns[history.slot(copies, positions)]}

        # The usual target is the nearest bound. A window that ends early is a bound all the same.
        distances = history.n_step - 1 + self._distances(len(copies))[:, 1:]
        owners, starts = (each.repeat(self._count - 1) for each in (copies, positions))
        later_stacks = None
        if self._count > 1:
            returns, discounts, steps = history.returns(owners, starts, discount, distances.ravel())
            arrays |= {"later_returns": returns, "later_discounts": discounts}
            if (legal := history.legal(owners, starts + steps)) is not None:
                arrays["later_legal"] = legal
            later_stacks = history.states(owners, starts + steps)

        distances = self._distances(len(copies)).ravel()
        owners, ends = (each.repeat(self._count) for each in (copies, positions))
        starts = np.maximum(ends - distances, history.whole_windows()[0][owners])
        returns, discounts, steps = history.returns(owners, starts, discount, distances)
        arrays |= {
            "earlier_returns": returns,
            "earlier_discounts": discounts * (starts + steps == ends),
            "earlier_actions": history.actions(owners, starts),
        }
        scaled = {n: x / reward_scale if n.endswith("returns") else x for n, x in arrays.items()}
        return Bounds(later_stacks, history.states(owners, starts), scaled)

    def get_state(self) -> State:
        return {
            # In parts, to stay under the size limit of one array.
            "returns": np.array_split(
                self._episode_returns.copy(), 1 + self._history.slots // 2**22
            ),
            "first_positions": self._first_positions.copy(),
            "generator": generator_state(self._random),
        }

    def set_state(self, state: State) -> None:
        self._episode_returns[:] = np.concatenate(state["returns"])
        self._first_positions[:] = state["first_positions"]
        set_generator_state(self._random, state["generator"])

    def _distances(self, samples: int) -> np.ndarray:
        if self._reach:
            return self._random.integers(1, self._reach + 1, (samples, self._count))
        return np.tile(np.arange(1, self._count + 1), (samples, 1))


class QReplayBuffer(ReplayBuffer):
    def __init__(
        self,
        learner: QLearner,
        settings: Mapping[str, Any],
        copies: int,
        seed: int,
        mixer: DemonstrationMixer | None = None,
    ) -> None:
        super().__init__(learner.network.architecture, settings, copies, seed)
        self._learner, self._mixer = learner, mixer
        self._bounds = None
        if (tightening := TighteningSettings.take_from(settings)).tightening != "off":
            random = generator(seed, "bounds")
            self._bounds = BoundSampler(self.history, tightening, self._learning.discount, random)

        self.notices = list(mixer.notices) if mixer else []
        self._queue: UpdateQueue | None = None
        self._queued: tuple[Draw | None, int] | None = None  # and how many batches that was
        if learner.network.compute.queues_updates:
            self._queue = UpdateQueue(learner, None if mixer else self._mirror())

    def append(self, records: Records) -> None:
        self.settle()
        super().append(records)
        if self._bounds:
            self._bounds.note_appended(records)

    def teach(self, updates: int, reward_scale: float) -> None:
        """Do this many updates, or none while there is no whole transition to learn from."""
        while updates > 0:
            self.settle()
            count = min(updates, MOST_QUEUED_UPDATES) if self._queue else 1
            updates -= count
            draw, transitions = self.sample(self._learning.batch_size, count, reward_scale)
            if transitions is None:
                return
            if self._queue:
                self._queue.add(transitions, count)
                self._queued = draw, count
            else:
                self.note_errors(draw, 1, self._learner.update(transitions))

    def settle(self) -> None:
        """Take in the queued updates' results. When that happens changes nothing."""
        if self._queue and self._queued:
            queued, self._queued = self._queued, None
            self.note_errors(*queued, self._queue.collect())

    def sample(
        self, size: int, batches: int, reward_scale: float
    ) -> tuple[Draw | None, Transitions | None]:
        """Batches end to end, and the part of them that the replay gave."""
        mixer, step = self._mixer, self._learner.step
        shown = mixer.samples_in(size, step) if mixer else 0
        if mixer and shown == size:
            return None, mixer.sample(shown * batches, reward_scale)
        draw = self.draw(size - shown, batches, step)
        if draw is None:
            return None, None
        own = self.transitions(draw, reward_scale)
        if mixer and shown:
            return draw, mixed(own, mixer.sample(shown * batches, reward_scale), batches)
        return draw, own

    def note_errors(self, draw: Draw | None, batches: int, errors: np.ndarray) -> None:
        if draw is not None:
            own = errors.reshape(batches, -1)[:, : len(draw.copies) // batches]
            self.sampler.note_errors(draw, own.ravel())

    def transitions(self, draw: Draw, reward_scale: float) -> Transitions:
        transitions = super().transitions(draw, reward_scale)
        if self._bounds:
            transitions.bounds = self._bounds.around(draw.copies, draw.positions, reward_scale)
        return transitions

    def _stateful_parts(self) -> dict[str, Stateful]:
        own: dict[str, Stateful | None] = {"bounds": self._bounds, "mixer": self._mixer}
        return super()._stateful_parts() | {name: part for name, part in own.items() if part}

    def _mirror(self) -> FrameMirror | None:
        network, fields, slots = self._learner.network, self._fields, self.history.slots
        frames = mirror_if_it_fits(network.architecture, fields, slots, network.compute.device)
        if frames is None:
            self.notices.append("the replay is too large for the device, so it feeds it batches")
            return None
        self.history.mirror = frames.write
        return frames
