"""The DDPG agent: it acts with noise, remembers, and learns between one call and the next."""

import math
from collections.abc import Sequence

import numpy as np

from glueq.agent.ddpg.config import DdpgSettings
from glueq.agent.ddpg.learner import DdpgLearner
from glueq.agent.ddpg.policy import DeterministicPolicy
from glueq.agent.network_agent import ActorCriticAgent
from glueq.agent.networks import compatibility
from glueq.agent.networks.actor_critic import ActorCritic
from glueq.agent.player import BatchPolicy
from glueq.agent.replay.buffer import ReplayBuffer, sample_for_user
from glueq.agent.replay.frame_buffer import Records
from glueq.agent.torch_defaults import AGENT_CALLS, under_torch_defaults
from glueq.glue.errors import BadInputError
from glueq.glue.messages import (
    AgentCalls,
    AgentDescription,
    AgentSetup,
    Call,
    Choices,
    Chunk,
    ReplayColumns,
    ReplayQuery,
    Snapshot,
    State,
)
from glueq.glue.roles import Stateful
from glueq.glue.spaces import Columns
from glueq.storage.agent_arrays import DDPG

_PULL = 0.15  # the share of the way back to 0 that Ornstein-Uhlenbeck noise goes in a step


class ActionNoise:
    """x ← (1 − pull)·x + σ·N(0, 1), from 0 in each episode. Gaussian noise has a pull of 1."""

    def __init__(self, kind: str, copies: int, elements: int) -> None:
        self._kept = 0.0 if kind == "gaussian" else 1 - _PULL
        self._latest = np.zeros((copies, elements), np.float32)

    def draw(
        self,
        copies: list[int],
        starts: Sequence[bool],
        generators: Sequence[np.random.Generator],
        scale: float,
    ) -> np.ndarray:
        elements = self._latest.shape[1]
        noise = scale * np.array(
            [each.standard_normal(elements, np.float32) for each in generators]
        )
        if self._kept:
            noise += self._kept * self._latest[copies] * np.logical_not(starts)[:, None]
            self._latest[copies] = noise
        return noise

    def get_state(self) -> State:
        return {"latest": self._latest.copy()}

    def set_state(self, state: State) -> None:
        self._latest[:] = state["latest"]


@under_torch_defaults(*AGENT_CALLS)
class DdpgAgent(ActorCriticAgent):
    def describe(self) -> AgentDescription:
        return AgentDescription(DDPG)

    def critic_count(self, setup: AgentSetup) -> int:
        return 1 + DdpgSettings.take_from(setup.settings).twin_critics

    def prepare(self, setup: AgentSetup) -> BatchPolicy:
        if not self.learning.target_tau:
            raise BadInputError("--agent ddpg has soft targets, so --target-tau must be above 0")
        own = DdpgSettings.take_from(setup.settings)
        self._replay = ReplayBuffer(
            self.first.architecture,
            setup.settings,
            setup.training_copies,
            setup.seed,
            real_actions=True,
        )
        targets = ActorCritic(self.first, self.networks.compute)
        self._learner = DdpgLearner(self.networks, targets, own, self.learning, setup.seed)
        self._learning_rates = self.learning.learning_rates()
        self._noise = ActionNoise(own.action_noise, setup.training_copies, self.layout.reals)
        self._noise_scales = own.noise_scales()
        self._policy = DeterministicPolicy(self.networks, self.layout)
        self._unrecorded: tuple[AgentCalls, Columns, np.ndarray] | None = None
        return self._policy

    def explore(self, batch: AgentCalls) -> Choices:
        frames = self.make_frames(batch.observations)
        stacks = self.stacker.push(batch, frames)
        generators = [self.generators[copy] for copy in batch.copies]
        if not self.explores:
            actions = self._policy.actions(stacks)
        elif self.progress.step < self._replay.settings.replay_start_size:
            actions = np.array([each.uniform(-1, 1, self.layout.reals) for each in generators])
        else:
            starts = [call == Call.START for call in batch.calls]
            scale = self._noise_scales(self.progress.step)
            noise = self._noise.draw(batch.copies, starts, generators, scale)
            actions = (self._policy.actions(stacks) + noise).clip(-1, 1)
        if not math.isfinite(actions.sum()):
            raise self.diverged("the policy is")
        self._unrecorded = (batch, frames, actions) if self.learns else None
        columns = self._policy.to_columns(actions[batch.acting_rows()])
        return Choices(columns, stop_reason=self._replay.reason_to_stop())

    def catch_up(self) -> None:
        if self._unrecorded is None:
            return
        (batch, frames, actions), self._unrecorded = self._unrecorded, None
        progress, learning = self.progress, self.learning
        waiting_steps = self._replay.settings.replay_start_size
        self.follow_inputs(frames, learning=progress.steps >= max(waiting_steps, 1000))
        starts, rewards, terminal = self.take_in(batch)
        copies = np.array(batch.copies)
        self._replay.append(Records(copies, starts, frames, rewards, terminal, actions))
        while progress.steps - waiting_steps - progress.steps_learnt >= learning.update_frequency:
            progress.steps_learnt += learning.update_frequency
            for _ in range(learning.updates_per_training):
                self._update()

    def message(self, text: str) -> str:
        if self.testing and text.startswith("finish_testing"):
            self.progress.mean_q = self._replay.hold_out_q(self._policy.values)
        return super().message(text)

    def metrics(self) -> dict[str, float]:
        progress = self.progress
        metrics = {
            "step": progress.step,
            "updates": self._learner.updates,
            "loss_total": self._learner.loss_total,
            "replay_bytes": self._replay.history.size_bytes,
        }
        if progress.mean_q is not None:
            metrics["mean_q"] = progress.mean_q * progress.reward_scale
        return metrics

    def sample_replay(self, query: ReplayQuery) -> ReplayColumns | None:
        history, observations = self._replay.history, compatibility.observation_space(self.first)
        architecture, to_actions = self.first.architecture, self._policy.to_columns
        return sample_for_user(history, query, architecture, observations, to_actions)

    def save(self) -> Snapshot:
        return Snapshot(super().save().state, self._replay.chunk_names())

    def save_chunk(self, name: str) -> State:
        return self._replay.dump_chunk(name)

    def restore_chunk(self, chunk: Chunk) -> None:
        self._replay.load_chunk(chunk.name, chunk.content)

    def stateful_parts(self) -> dict[str, Stateful]:
        own: dict[str, Stateful] = {
            "learner": self._learner,
            "replay": self._replay,
            "noise": self._noise,
        }
        return super().stateful_parts() | own

    def _update(self) -> None:
        step = self.progress.step
        if draw := self._replay.draw(self.learning.batch_size, 1, step):
            batch = self._replay.transitions(draw, self.progress.reward_scale)
            errors = self._learner.update(batch, self._learning_rates(step))
            if errors is None:
                raise self.diverged("the loss is")
            self._replay.sampler.note_errors(draw, errors)
