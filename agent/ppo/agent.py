"""The PPO agent: it gathers a rollout from all environments, learns from it, and throws it away."""

import math

import numpy as np

from glueq.agent.network_agent import ActorCriticAgent
from glueq.agent.networks.preprocessing import Stacks
from glueq.agent.player import BatchPolicy, legal_actions
from glueq.agent.ppo.config import PpoSettings
from glueq.agent.ppo.learner import FIGURES, PpoLearner
from glueq.agent.ppo.policy import Distribution, LikeliestPolicy
from glueq.agent.registry import check_rollout_fits
from glueq.agent.torch_defaults import AGENT_CALLS, under_torch_defaults
from glueq.glue.messages import AgentCalls, AgentDescription, AgentSetup, Choices, State
from glueq.glue.roles import Stateful
from glueq.glue.spaces import Columns
from glueq.storage.agent_arrays import LOG_DEVIATION, PPO

_FRAMES = "frames/"
_PART_BYTES = 64 * 2**20  # in a checkpoint


class Rollout:
    """Every column has the records on its first axis. `copies` and `starts` are always there."""

    def __init__(self) -> None:
        self._parts: list[Columns] = []

    def append(self, stacks: Stacks, legal: np.ndarray | None, **columns: np.ndarray) -> None:
        columns |= {_FRAMES + leaf: stack.swapaxes(0, 1) for leaf, stack in stacks.items()}
        self._parts.append(columns if legal is None else columns | {"legal": legal})

    def take(self) -> tuple[Stacks, Columns]:
        """All the records. Each copy's last stays too, since its action's outcome is to come."""
        columns = self._joined()
        last_of_copy = {copy: index for index, copy in enumerate(columns["copies"].tolist())}
        kept = {name: column[list(last_of_copy.values())] for name, column in columns.items()}
        self._parts = [kept]
        leaves = [name for name in columns if name.startswith(_FRAMES)]
        stacks = {name.removeprefix(_FRAMES): columns.pop(name).swapaxes(0, 1) for name in leaves}
        return stacks, columns

    def get_state(self) -> State:
        columns = self._joined() if self._parts else {}
        return {
            name: np.array_split(np.ascontiguousarray(column), 1 + column.nbytes // _PART_BYTES)
            for name, column in columns.items()
        }

    def set_state(self, state: State) -> None:
        self._parts = (
            [{name: np.concatenate(each) for name, each in state.items()}] if state else []
        )

    def _joined(self) -> Columns:
        parts = self._parts
        if mask := next((part["legal"].shape[1:] for part in parts if "legal" in part), None):
            for part in parts:
                part.setdefault("legal", np.ones((len(part["copies"]), *mask), bool))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


_FRAMES_FOLLOWED = 256  # at once, since their statistics are worked out in doubles


@under_torch_defaults(*AGENT_CALLS)
class PpoAgent(ActorCriticAgent):
    def describe(self) -> AgentDescription:
        return AgentDescription(PPO)

    def prepare(self, setup: AgentSetup) -> BatchPolicy:
        self._own = PpoSettings.take_from(setup.settings)
        check_rollout_fits(self.first.architecture, self._own.rollout_steps)
        self._distribution = Distribution(self.layout, self.networks.compute.device)
        self._learner = PpoLearner(
            self.networks, self._distribution, self._own, self.learning, setup.seed
        )
        self._learning_rates = self.learning.learning_rates()
        self._rollout = Rollout()
        self._unrecorded: tuple[AgentCalls, Stacks, np.ndarray | None, Columns] | None = None
        self._team = None
        if self.networks.compute.learners > 1:
            from glueq.agent.backends.distributed.lead import share_ppo

            self._team = share_ppo(self._learner, self.networks, self.first, setup)
            self.resources.callback(self._team.close)
        return LikeliestPolicy(self.networks.actor, self.layout)

    def step(self, batch: AgentCalls) -> Choices:
        if self._team:
            self._team.call_roll()
        return super().step(batch)

    def explore(self, batch: AgentCalls) -> Choices:
        """The few rows that end an episode draw an action too, which keeps the records alike."""
        legal = legal_actions(batch, self._distribution.combinations)
        stacks = self.stacker.push(batch, self.make_frames(batch.observations))
        generators = [self.generators[copy] for copy in batch.copies]
        outputs = self.networks.actor.q_values(stacks)
        choices = self._distribution.choose(outputs, legal, generators if self.explores else ())
        reals = self._distribution.means(outputs)
        drawn = {"outputs": outputs, "choices": choices, "reals": reals}
        if self.layout.reals:
            logs = self.networks.tensors[LOG_DEVIATION].numpy(force=True)
            noise = [each.standard_normal(len(logs), np.float32) for each in generators]
            reals = drawn["reals"] = reals + np.exp(logs) * noise * self.explores
            drawn["log_deviations"] = logs[np.newaxis].repeat(len(reals), axis=0)
        if not math.isfinite(outputs.sum()):
            raise self.diverged("the policy is")
        self._unrecorded = (batch, stacks, legal, drawn) if self.learns else None
        rows = batch.acting_rows()
        return Choices(self.layout.to_columns(choices[rows], reals[rows]))

    def catch_up(self) -> None:
        if self._unrecorded is None:
            return
        (batch, stacks, legal, drawn), self._unrecorded = self._unrecorded, None
        starts, rewards, terminal = self.take_in(batch)
        outcome = {"starts": starts, "rewards": rewards, "terminal": terminal}
        self._rollout.append(stacks, legal, copies=np.array(batch.copies), **outcome, **drawn)
        if self.progress.steps - self.progress.steps_learnt >= self._own.rollout_steps:
            self._learn()

    def metrics(self) -> dict[str, float]:
        totals = self._learner.totals
        return {
            "step": self.progress.step,
            "updates": self._learner.updates,
            "loss_total": totals["root_value_loss"],
            **{f"total:{name}": totals[name] for name in FIGURES},
        }

    def stateful_parts(self) -> dict[str, Stateful]:
        return super().stateful_parts() | {"learner": self._learner, "rollout": self._rollout}

    def _learn(self) -> None:
        progress = self.progress
        stacks, records = self._rollout.take()
        for start in range(0, len(records["copies"]), _FRAMES_FOLLOWED):
            newest = {leaf: s[-1, start : start + _FRAMES_FOLLOWED] for leaf, s in stacks.items()}
            self.follow_inputs(newest, learning=progress.steps_learnt >= 1000)
        samples = self._learner.samples(stacks, records, progress.reward_scale)
        if not self._learner.learn(samples, self._learning_rates(progress.step)):
            raise self.diverged("the loss is")
        progress.steps_learnt = progress.steps
