"""The Python API. Each function imports what it needs, so that `import glueq` stays light."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from glueq.common.interfaces import Callback, Progress
from glueq.run import Run

if TYPE_CHECKING:
    import gymnasium
    from matplotlib.figure import Figure

    from glueq.agent.deploy.api import Network, Policy
    from glueq.agent.deploy.module import PolicyModule
    from glueq.storage.network_file import NetworkFile

Runs: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_Source = str | os.PathLike[str] | Progress
_Weights = Literal["online", "target", "averaged"]


def train(*, callbacks: Callback | Sequence[Callback] = (), **settings: Any) -> Run:
    """Train, with `glueq train`'s flags as keywords: `train(rom="pong", target_score=18)`.

    `env`, `agent` and each `wrapper` may be an import path, a class or a function.
    `env` and `agent` may also be an instance. Bad input raises ValueError. Ctrl-C saves the run,
    and then raises KeyboardInterrupt.

    It needs no `if __name__ == "__main__"` guard. A run whose `env` or `agent` is an instance has
    one environment. `env` may also be an id that your program has registered with Gymnasium; a
    command then needs `--env FILE.py:ID`. Torch's default type, device, gradient mode and autocast
    may be as you like: glueq sets them aside for each of its own calls.
    """
    from glueq.launch.training import train_from_python

    return train_from_python(settings, callbacks)


def make_env(game: str, **settings: Any) -> "gymnasium.Env[Any, Any]":
    """Make an Atari game as `train(rom=game)` plays it, as a Gymnasium environment.

    Its observations are single preprocessed frames, which `load_policy` takes. An episode is a
    whole game, a reward is the points won, and `info` has the `lives`. `render()` gives the screen.

    The keywords are `preset`, `protocol`, `test_frame_cap`, at which an episode is truncated, and
    the Atari settings, such as `action_set`.
    """
    from glueq.launch.games import make_game

    return make_game(game, settings)


def load_network(
    path: _Source,
    *,
    weights: _Weights | None = None,
    device: str = "cpu",
    unnormalised: bool = False,
    encoder: Any = "",
    network_module: Any = "",
) -> "Network":
    """Open a network file, or a run folder's best network, to read its `q_values(batch)`.

    One that holds the statistics of `NormalizeObservation` applies them, as in `load_policy`.

    Given a callback's `progress`, it copies the agent's network. That copy takes observations as
    the agent gets them, behind every wrapper, unless `unnormalised=True` asks it to apply the
    statistics. `weights` then chooses among the agent's. The default is those that evaluations
    play and files hold: the averaged ones if the run has `--average-steps`, and else the online.
    """
    from glueq.agent.deploy.api import Network

    return Network(
        _read_for_batches(path, weights, unnormalised), device, encoder or network_module
    )


def load_module(
    path: _Source,
    *,
    weights: _Weights | None = None,
    test_policy: str | None = None,
    unnormalised: bool = False,
    encoder: Any = "",
    network_module: Any = "",
) -> "PolicyModule":
    """Open a network as a `torch.nn.Module`, on the CPU and in eval mode.

    It takes a batch of observations, and gives Q-values or, for PPO and DDPG, actions. `weights`
    and `unnormalised` are as in `load_network`, and PPO's `test_policy` is as in `load_policy`.

    It is in float32. Critics are left out, and wrappers are yours to apply. A forward hook on a
    layer, such as `module.policy.network.branch1_conv1`, sees that layer's activations.
    """
    from glueq.agent.deploy.module import PolicyModule
    from glueq.config.inheritance import to_deploy

    stored = _read_for_batches(path, weights, unnormalised)
    stored = to_deploy(stored, {"test_policy": test_policy}, "glueq.load_module()")
    return PolicyModule(stored, encoder or network_module)


def load_policy(
    path: _Source,
    *,
    weights: _Weights | None = None,
    test_epsilon: float = 0.0,
    test_policy: str | None = None,
    softmax_beta: float | None = None,
    seed: int = 0,
    device: str = "cpu",
    env: Any = None,
    waive_wrappers: bool = False,
    unnormalised: bool = False,
    encoder: Any = "",
    network_module: Any = "",
) -> "Policy":
    """Open a network to play with: `reset()` for each episode, then `act(observation)`.

    For a network trained behind wrappers, wrap your environment likewise and pass it as `env`: its
    wrappers get what they learnt in training, and are frozen. Without `env`, say with
    `waive_wrappers=True` that you apply them, or with `unnormalised=True` that you apply all but
    `NormalizeObservation`, which the policy then does itself.

    `test_policy="behaviour"` samples PPO's policy or a table's softmax, with a generator that
    `seed` fixes, and `"final"` is greedy. By default PPO is played as its run was evaluated, and
    a table is greedy unless it is given a `softmax_beta`.

    Given a callback's `progress`, `weights` is as in `load_network`, and `waive_wrappers=True`
    takes observations as the agent gets them.
    """
    from glueq.agent.deploy.api import Policy
    from glueq.common.notices import notices_as_warnings
    from glueq.config.inheritance import behind_own_wrappers, check_wrappers, to_deploy

    stored = _read_network(path, weights)
    with notices_as_warnings():
        if isinstance(path, Progress) and stored.wrapper_state and env is None and not unnormalised:
            stored = _as_the_agent_sees(stored, waive_wrappers)
        if env is None:
            spell = "{}=True".format
            check_wrappers(
                stored, "the network", waive_wrappers, unnormalised, spell, takes_env=True
            )
        else:
            stored = behind_own_wrappers(stored, env)
    asked = {"test_policy": test_policy, "softmax_beta": softmax_beta}
    stored = to_deploy(stored, asked, "glueq.load_policy()")
    return Policy(stored, device, test_epsilon, seed, encoder or network_module)


def plot(*runs: Runs, **options: Any) -> "Figure":
    """Draw as `glueq plot` does, with its flags as keywords: `plot(sweep, kind="aggregates")`.

    Returns the matplotlib figure, and writes a file only if `out` is given. `label` may be a
    dictionary from arms' names to their labels.
    """
    from glueq.cli.flags import read_keywords, read_paths
    from glueq.config.commands import PLOT_OPTIONS
    from glueq.reports.plot import make_plot

    return make_plot(read_paths(runs), read_keywords(options, PLOT_OPTIONS))


def report(*runs: Runs, **options: Any) -> dict[str, Any]:
    """The data that `glueq report --json` prints, with that command's flags as keywords.

    It writes the page only if `out` is given, and the tables and figures only with `export`.

    An estimate is `[value, low, high]`, with None for the ends where there is no interval. Along a
    curve, each of the three is a list. The keys are:

    - `aggregates`: `{ARM: {"iqm", "median", "mean", "optimality_gap"}}`, each an estimate.
    - `scores` and `raw_scores`: `{ARM: {GAME: [a score for each seed]}}`, as fractions of the human
      score and as points.
    - `warnings`: a list of texts.
    - `comparisons`: a dictionary for each set of arms that can be compared.

    A comparison has:

    - `protocol`, `frames`, `arms` and `games`; `aggregated_games` are those with human scores.
    - `probability_of_improvement`: `{ARM: {OVER: estimate}}`. Of more than four arms, each is set
      only against the first. `differences` has the same form for each game.
    - `profiles`: `thresholds`, and `fractions` by arm.
    - `against_frames` and `against_time`: by arm, `frames` or `seconds` and the four aggregates, at
      up to 25 points of the stretch that all its runs cover.
    - `beside_published`, if any baseline matches: the `games`, and the aggregates of `arms` and
      `baselines` on them.
    """
    from glueq.cli.flags import read_keywords, read_paths
    from glueq.config.commands import REPORT_OPTIONS
    from glueq.reports.report import make_report

    return make_report(read_paths(runs), read_keywords(options, REPORT_OPTIONS))()


def _as_the_agent_sees(stored: "NetworkFile", is_meant: bool) -> "NetworkFile":
    """A callback's policy may be for the run's observations or a bare environment's."""
    from glueq.common.errors import BadInputError

    if is_meant:
        stored.wrapper_state = None
    elif stored.wrapper_state and stored.wrapper_state.normaliser:
        raise BadInputError(
            "the run normalises its observations; pass waive_wrappers=True to act on normalised "
            "ones, such as step.observation, or unnormalised=True to act on raw ones"
        )
    return stored


def _read_for_batches(path: _Source, weights: str | None, unnormalised: bool) -> "NetworkFile":
    """Refuses a network that would normalise what its user has normalised already."""
    from glueq.agent.registry import why_not_returns
    from glueq.config.inheritance import check_wrappers

    stored = _read_network(path, weights)
    if reason := why_not_returns(stored):
        warnings.warn(reason, stacklevel=3)
    if isinstance(path, Progress) and not unnormalised:
        stored.wrapper_state = None
    if stored.wrapper_state and stored.wrapper_state.normaliser:
        check_wrappers(stored, "the network", False, unnormalised, "{}=True".format)
    return stored


def _read_network(path: _Source, weights: str | None) -> "NetworkFile":
    from glueq.common.errors import BadInputError
    from glueq.storage.network_file import read_network

    if weights not in (None, *get_args(_Weights)):
        raise BadInputError(f"weights must be online, target or averaged, not {weights!r:.60}")
    if isinstance(path, Progress):
        return path._network(weights)
    stored = path._best_network() if isinstance(path, Run) else read_network(Path(path))
    held = "averaged" if stored.settings.get("average_steps") else "online"
    if weights not in (None, held):
        raise BadInputError(
            f"the network file holds only the {held} weights; a callback's progress has the rest"
        )
    return stored
