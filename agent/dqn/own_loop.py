"""What `glueq.Learner` does, once its settings are settled."""

import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from glueq.agent.backends import eager
from glueq.agent.batch import Batch
from glueq.agent.deploy.values import legal_in_batch
from glueq.agent.dqn.agent import QAgent
from glueq.agent.dqn.config import Tightening
from glueq.agent.dqn.policy import ReturnEstimates
from glueq.agent.dqn.user_batches import Translation
from glueq.agent.learner import UpdateResult
from glueq.agent.networks.network import Network
from glueq.agent.player import masked
from glueq.agent.torch_defaults import under_torch_defaults
from glueq.common.errors import BadInputError
from glueq.glue.masks import ActionMasks
from glueq.glue.messages import ACTION_MASK, AgentCalls, AgentSetup, Call
from glueq.glue.spaces import Columns, from_row, row_of, split, to_row
from glueq.storage.files import with_home
from glueq.storage.network_file import write_network

_ONLY_ENV = np.zeros(1, np.int64)


@under_torch_defaults("__init__", "act", "q_values", "add", "train", "update_target", "set_weights")
class OwnLoopLearner:
    """A `QAgent` whose calls come from the user's loop. `sources` has the user's parts."""

    def __init__(self, setup: AgentSetup, sources: Mapping[str, Any]) -> None:
        self._agent = agent = QAgent(sources, owns_torch=False)
        for text in agent.init(setup).notices:
            warnings.warn(text, stacklevel=4)
        self._learner, self._replay, self._progress = agent.learner, agent.replay, agent.progress
        self._learner.step = self._progress.step
        self._exact = agent.compute.exact  # between calls, torch's switches are the user's
        self._translation = Translation(setup.task, agent.first.architecture)
        self._masks = ActionMasks(setup.task.observations, setup.task.actions)
        self._latest: UpdateResult | None = None
        self._open_end: Columns | None = None  # the frame from which the latest episode may go on
        self._last_batch: tuple[Batch[np.ndarray], float] | None = None  # and its reward scale

    @property
    def steps(self) -> int:
        """The transitions added so far. Schedules go by this count."""
        return self._progress.step

    @property
    def epsilon(self) -> float:
        return self._agent.epsilon

    def act(self, observation: Any, *, explore: bool = True, action_mask: Any = None) -> Any:
        """An ε-greedy action or, without `explore`, the best."""
        frames = self._translation.frame(observation, "observation")
        legal = self._legal(observation, action_mask)
        info = {} if legal is None else {ACTION_MASK: legal[None]}
        batch = AgentCalls.single(Call.START, {}, info=info)
        player = self._agent.explorer if explore else self._agent.evaluator
        with self._exact():
            chosen = player.play(batch, self.epsilon * explore, frames).actions
        return from_row(self._agent.setup.task.actions, row_of(chosen, 0))

    def q_values(
        self, observations: Any, *, target: bool = False, action_mask: Any = None
    ) -> np.ndarray:
        """B observations -> B × actions: estimates of returns, in reward units.

        Where some actions are forbidden, pass B masks as `action_mask`. Those actions get −∞.
        """
        stacks = self._translation.stacks(observations, "observations")
        with self._exact():
            q_values = self._network(target).predict(stacks)
        parts = split(self._agent.setup.task.observations, observations, "observations")
        legal = legal_in_batch(self._masks, parts, action_mask, len(q_values))
        return masked(self._estimates(self._progress.reward_scale)(q_values, legal), legal)

    def add(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool = False,
        *,
        next_action_mask: Any = None,
    ) -> None:
        """One transition. If it begins where the last one ended, they are of one episode."""
        translation = self._translation
        now = translation.frame(observation, "observation")
        following = translation.frame(next_observation, "next observation")
        number = translation.action_number(action)
        mask = self._legal(next_observation, next_action_mask)
        legal = None if mask is None else translation.legal(mask)[None]
        reward = translation.reward(reward)
        call = Call.END if terminated else Call.TRUNCATED if truncated else Call.STEP

        last = self._open_end
        if last is None or not all(np.array_equal(now[leaf], last[leaf]) for leaf in now):
            self._append(Call.START, now, 0.0, None)
        self._replay.frame_buffer.set_latest_actions(_ONLY_ENV, number)
        self._append(call, following, reward, legal)
        self._open_end = following if call == Call.STEP else None

    def train(
        self, batch: Mapping[str, Any] | None = None, *, update_target: bool = True
    ) -> float | None:
        """One update, on this batch or one from the replay buffer. Returns its loss.

        Returns None while the replay buffer has nothing to give. Without `update_target`, the
        target network stays as it is, even if it is due to move.
        """
        config, scale = self._agent.config, self._progress.reward_scale
        if batch is None:
            if not (drawn := self._agent.sample(1)):
                return None
            (transitions,) = drawn
        elif isinstance(config.targets, Tightening):
            raise BadInputError("tightening needs the steps around each one, so it takes no batch")
        elif self._learner.hooks.future_steps:
            raise BadInputError(
                "the auxiliary loss needs the steps after each, so it takes no batch"
            )
        elif (
            config.correct_returns
            and self._agent.wanted.horizon.n_step > 1
            and "discounts" in batch
        ):
            raise BadInputError(
                "correct_returns needs the steps inside each return, so it takes only a batch of "
                "single steps, without discounts"
            )
        else:
            transitions = self._translation.from_user(batch, self._agent.wanted.horizon.discount)
            limit = 1 if config.rewards == "clip" and "discounts" not in batch else math.inf
            rewards = transitions.rewards.clip(-limit, limit) / np.float32(scale)
            transitions = transitions._replace(rewards=rewards)
        self._learner.moves_target = update_target
        with self._exact():
            self._latest = eager.train(self._learner, transitions)
        self._replay.update_priorities(self._latest.priorities.cpu().numpy())
        self._last_batch = transitions, scale
        return self._latest.loss.item()

    def update_target(self) -> None:
        """Copy the weights to the target network now."""
        self._learner.move_target()

    def replay(self) -> dict[str, Any]:
        """Every transition that `train` may draw, oldest first, as one batch."""
        history = self._replay.frame_buffer
        positions = np.arange(*(each[0] for each in history.whole_windows()))
        positions = positions[history.was_acted_on(0 * positions, positions)]
        horizon = self._agent.wanted.horizon._replace(has_path=False)
        transitions = history.transitions(0 * positions, positions, horizon)
        return self._translation.to_user(transitions, 1.0)

    @property
    def last_batch(self) -> dict[str, Any] | None:
        return None if self._last_batch is None else self._translation.to_user(*self._last_batch)

    @property
    def last_q_values(self) -> np.ndarray | None:
        """Those of `last_batch`'s observations before its update. None with a loss of your own."""
        latest = self._latest
        if self._last_batch is None or latest is None or latest.q_values is None:
            return None
        transitions, scale = self._last_batch
        return self._estimates(scale)(latest.q_values.float().cpu().numpy(), transitions.legal)

    def get_weights(self, *, target: bool = False) -> dict[str, np.ndarray]:
        """Copies, named as in a network file."""
        return self._network(target).get_weights()

    def set_weights(self, weights: Mapping[str, Any], *, target: bool = False) -> None:
        """All of them or some."""
        shapes = self._learner.network.architecture.weight_shapes()
        self._network(target).set_weights(self._translation.weights(weights, shapes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a network file, which `load_policy` and `Learner(nn_file=...)` open."""
        write_network(Path(with_home(path)), self._agent.network_file())

    def _legal(self, observation: Any, mask: Any) -> np.ndarray | None:
        """The actions that both the observation's own mask and the given one allow."""
        space = self._agent.setup.task.observations
        row = to_row(space, observation, "observation") if self._masks.observed else {}
        return self._masks.legal(row, mask)

    def _estimates(self, reward_scale: float) -> ReturnEstimates:
        return ReturnEstimates.of(self._agent.setup.settings, reward_scale)

    def _network(self, target: bool) -> Network:
        return self._learner.target_network if target else self._learner.network

    def _append(self, call: Call, frames: Columns, reward: float, legal: np.ndarray | None) -> None:
        batch = AgentCalls.single(call, {}, reward)
        self._agent.observe(batch, frames)
        actions = np.zeros(int(call <= Call.STEP), np.int64)  # the next transition will say
        self._agent.remember(batch, frames, legal, actions, {})
