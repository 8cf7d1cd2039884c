"""What one update of any agent is given: a batch of transitions, and the update's own inputs.

B is the batch's size and A the number of actions. The host builds these records of NumPy arrays,
and a backend turns those into tensors.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

_Array = TypeVar("_Array")


class Future(NamedTuple, Generic[_Array]):
    """The K steps from each sampled state on, for a user's loss."""

    states: list[list[_Array]]  # K of them: `states[k]` is k + 1 steps ahead
    actions: _Array  # [B, K]; the first is the batch's action
    rewards: _Array  # [B, K]
    mask: _Array  # [B, K]: false past an episode's end or the newest step, where the rest is filler
    terminal: _Array  # [B, K]: whether that step reaches a terminal state


class Path(NamedTuple, Generic[_Array]):
    """The K = n − 1 steps inside each return, at which it could be cut: [B, K, ...]."""

    states: list[_Array]
    actions: _Array
    returns: _Array  # from the sampled step up to this one
    discounts: _Array  # of this step's value; 0 marks no such step
    legal: _Array | None = None


class Bounds(NamedTuple, Generic[_Array]):
    """For optimality tightening, K steps before each sample and K − 1 after: [B, K, ...]."""

    episode_returns: _Array  # [B, 1]: to the episode's end, or −∞ while that is unknown
    earlier_states: list[_Array]
    earlier_actions: _Array
    earlier_returns: _Array  # from there to the sampled step
    earlier_discounts: _Array  # 0 marks no such step
    later_states: list[_Array] | None = None
    later_returns: _Array | None = None
    later_discounts: _Array | None = None
    later_legal: _Array | None = None


class OnPolicy(NamedTuple, Generic[_Array]):
    """What the policy that gathered a rollout did at each step, and how well that went."""

    choices: _Array  # [B, discrete elements]
    continuous: _Array  # [B, continuous elements], before they were clipped to their bounds
    log_probabilities: _Array  # [B, parts of the action]
    values: _Array  # [B]
    advantages: _Array  # [B]
    targets: _Array  # [B]: for the values


class Sequences(NamedTuple, Generic[_Array]):
    """For a recurrent network: any burn-in, T steps to learn from, and those that returns reach."""

    states: list[_Array]  # [B, all those steps, history, *frame] for each branch, and the context
    continues: _Array  # [B, all those steps]: whether the step takes the memory of the one before
    shares: _Array  # [B, T]: each step's weight in the loss, which is 0 for filler


class Batch(NamedTuple, Generic[_Array]):
    """Every array has the samples on its first axis.

    States have an array [B, history, *frame] for each branch of the network. While the frames are
    mirrored on a device, the host's states hold one array [B, history] of their slots instead.
    """

    states: list[_Array]
    actions: _Array  # [B] numbers, or [B, elements] where actions are continuous
    rewards: _Array  # [B]: n-step returns, clipped or scaled as `--rewards` says
    discounts: _Array  # [B]: γⁿ, or 0 after a terminal
    next_states: list[_Array]  # n steps on
    legal_next: _Array | None = None  # [B, A]
    weights: _Array | None = None  # [B]: for the losses, such as prioritised replay's
    legal: _Array | None = None  # [B, A]: in `states`
    extras: dict[str, _Array] = {}  # what an add-on stored with each step
    future: Future[_Array] | None = None
    bounds: Bounds[_Array] | None = None
    path: Path[_Array] | None = None  # until the learner has finished the returns
    on_policy: OnPolicy[_Array] | None = None
    noise: dict[str, _Array] = {}  # each sample's own random numbers, such as dropout's masks
    # [B, 3]: what `--random-shift` does to `states` and `next_states` as a network reads them.
    jitters: _Array | None = None
    next_jitters: _Array | None = None
    sequences: Sequences[_Array] | None = None  # `agent/sequences.py` describes such a batch

    def map_states(self, function: Callable[[list[Any], int], list[Any]]) -> "Batch[_Array]":
        """`function` gets each set of states, and the number of axes before the history's."""
        if sequences := self.sequences:  # the other states are only places in these
            states = function(sequences.states, 2)
            return self._replace(sequences=sequences._replace(states=states))
        states, next_states = function(self.states, 1), function(self.next_states, 1)
        future, bounds, path = self.future, self.bounds, self.path
        if future:
            future = future._replace(states=[function(each, 1) for each in future.states])
        if bounds:
            later = bounds.later_states and function(bounds.later_states, 2)
            earlier = function(bounds.earlier_states, 2)
            bounds = bounds._replace(earlier_states=earlier, later_states=later)
        if path:
            path = path._replace(states=function(path.states, 2))
        return self._replace(
            states=states, next_states=next_states, future=future, bounds=bounds, path=path
        )


class StepInputs(NamedTuple):
    """All else that varies from update to update. In a CUDA graph, the numbers are tensors."""

    learning_rate: Any
    target_tau: Any = None  # how far the target networks move afterwards, if at all
    ema_tau: Any = None  # the same for the moving average of the weights
    online_noise: dict[str, Any] = {}  # by noisy layer
    target_noise: dict[str, Any] = {}
    tightening_weight: Any = None
    uses_upper_bounds: Any = None  # 1 or 0
    discount: Any = None  # γ, where a user's code may ask for it
    diagnoses: Any = None  # 1 in the few updates that measure the diagnostics
