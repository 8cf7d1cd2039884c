"""The Q-learning agent's replay: with bounds and demonstrations, and feeding the learner."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from glueq.agent.agents.mixing import Mixer
from glueq.agent.device.frames import DeviceFrames, mirror_if_it_fits
from glueq.agent.device.queue import MOST_QUEUED_UPDATES, UpdateQueue
from glueq.agent.learning.learner import QLearner
from glueq.agent.replay.bounds import BoundSampler
from glueq.agent.replay.demonstrations import mixed
from glueq.agent.replay.history import Records, Transitions
from glueq.agent.replay.replay import Replay
from glueq.agent.replay.sampling import Draw
from glueq.agent.settings import TighteningSettings
from glueq.glue.roles import Stateful
from glueq.glue.seeding import generator


class Experience(Replay):
    def __init__(
        self,
        learner: QLearner,
        settings: Mapping[str, Any],
        copies: int,
        seed: int,
        mixer: Mixer | None = None,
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

    def _mirror(self) -> DeviceFrames | None:
        network, fields, slots = self._learner.network, self._fields, self.history.slots
        frames = mirror_if_it_fits(network.architecture, fields, slots, network.compute.device)
        if frames is None:
            self.notices.append("the replay is too large for the device, so it feeds it batches")
            return None
        self.history.mirror = frames.write
        return frames
