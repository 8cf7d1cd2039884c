"""One-step Q-learning in a controller's table, with α and ε that fall from episode to episode."""

import dataclasses
import math
import statistics

from glueq.agent.tabular.controller import Controller
from glueq.glue.messages import AgentCalls, Call, Choices, State


@dataclasses.dataclass(frozen=True)
class Rates:
    first_alpha: float
    first_epsilon: float
    decay: float
    discount: float


@dataclasses.dataclass
class Totals:
    steps: int = 0
    episodes: int = 0  # begun
    updates: int = 0
    error: float = 0.0
    latest_return: float = 0.0  # discounted; the mean of the episodes that ended last


@dataclasses.dataclass
class _Episode:
    decayed: float  # what α and ε are multiplied by
    state: int = 0
    action: int = 0
    weight: float = 1.0  # of the next reward
    discounted_return: float = 0.0


class TableLearner:
    def __init__(self, controller: Controller, rates: Rates, totals: Totals) -> None:
        self._controller, self._rates = controller, rates
        self.totals = totals
        self._episodes: dict[int, _Episode] = {}

    @property
    def epsilon(self) -> float:
        """That of the newest episode."""
        return self._rates.first_epsilon * self._decayed(max(self.totals.episodes - 1, 0))

    def step(self, batch: AgentCalls, explores: bool = True) -> Choices:
        controller, rates, totals = self._controller, self._rates, self.totals
        actions, returns = [], []
        for copy, call, reward, state, options in zip(
            batch.copies, batch.calls, batch.rewards, *controller.observe(batch), strict=True
        ):
            if call == Call.START:
                episode = self._episodes[copy] = _Episode(self._decayed(totals.episodes))
                totals.episodes += 1
            else:
                episode, values = self._episodes[copy], controller.rows[state].tolist()
                future = 0.0 if call == Call.END else max(values[action] for action in options)
                self._learn(episode, reward, future)
            if call <= Call.STEP:
                epsilon = rates.first_epsilon * episode.decayed * explores
                episode.state = state
                episode.action = controller.choose(copy, state, options, epsilon)
                actions.append(episode.action)
            else:
                returns.append(episode.discounted_return)
        if returns:
            totals.latest_return = statistics.fmean(returns)
        return Choices(controller.to_columns(actions))

    def get_state(self) -> State:
        return {
            "rows": self._controller.rows.copy(),
            "controller": self._controller.get_state(),
            "totals": dataclasses.asdict(self.totals),
            "episodes": {str(c): dataclasses.asdict(each) for c, each in self._episodes.items()},
        }

    def set_state(self, state: State) -> None:
        self._controller.rows[:] = state["rows"]
        self._controller.set_state(state["controller"])
        self.totals = Totals(**state["totals"])
        self._episodes = {int(copy): _Episode(**each) for copy, each in state["episodes"].items()}

    def _learn(self, episode: _Episode, reward: float, future: float) -> None:
        rows, rates, totals = self._controller.rows, self._rates, self.totals
        value = rows.item(episode.state, episode.action)
        error = reward + rates.discount * future - value
        rows[episode.state, episode.action] = value + rates.first_alpha * episode.decayed * error
        episode.discounted_return += episode.weight * reward
        episode.weight *= rates.discount
        totals.steps += 1
        totals.updates += 1
        totals.error += abs(error)

    def _decayed(self, episodes: int) -> float:
        return math.exp(-self._rates.decay * episodes)
