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
    """Train an agent, and return its `Run`.

    Each flag of `glueq train` is a keyword here, as in `train(rom="pong", target_score=18)`.
    `callbacks` is one `Callback` or a list of them.

    `env`, `agent` and each `wrapper` may be an import path, a class or a function. `env` and
    `agent` may also be an instance, and the run then has only one environment. `env` may also be
    an id that your program has registered with Gymnasium. To use that run in a command afterwards,
    pass `--env FILE.py:ID`.

    Bad input raises ValueError. Ctrl-C saves the run, and then raises KeyboardInterrupt.

    Your script needs no `if __name__ == "__main__"` guard. You may set torch's default type,
    device, gradient mode and autocast as you like, because glueq sets them aside while it works.
    """
    from glueq.launch.training import train_from_python

    return train_from_python(settings, callbacks)


def make_env(game: str, **settings: Any) -> "gymnasium.Env[Any, Any]":
    """Return an Atari game as a Gymnasium environment, set up as `train(rom=game)` plays it.

    Each observation is one preprocessed frame, which you can pass to a policy's `act`. An episode
    is a whole game, and a reward is the number of points won. `info["lives"]` counts the lives that
    are left, and `render()` returns the screen.

    The keywords are `preset`, `protocol`, `test_frame_cap` and the Atari settings, such as
    `action_set`. An episode is truncated after `test_frame_cap` frames.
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
    """Open a trained network, and return a `Network` that computes Q-values for batches.

    `path`, `device`, `encoder` and `network_module` mean the same as in `load_policy`. If the
    network was trained behind `NormalizeObservation`, pass `unnormalised=True` and give it raw
    observations. The network then applies that wrapper's statistics itself.

    If `path` is a callback's `progress`, the function copies the agent's present network. The copy
    takes observations as the agent gets them, behind every wrapper, unless you pass
    `unnormalised=True`. `weights` then chooses the `"online"`, `"target"` or `"averaged"` weights.
    By default you get the weights that evaluations play and that network files hold. Those are the
    averaged weights if the run has `average_steps`, and otherwise the online weights.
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
    """Open a trained network as a `torch.nn.Module`, in float32, on the CPU and in eval mode.

    The module takes a batch of observations. It returns Q-values or, for the agents `ppo` and
    `ddpg`, actions. It holds no critic, and you apply any wrappers yourself. `weights` and
    `unnormalised` mean the same as in `load_network`, and the other arguments as in `load_policy`.

    To see a layer's activations, register a forward hook on it. For example, the first convolution
    is `module.policy.network.branch1_conv1`.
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
    """Open a trained network, and return a `Policy` that chooses one action at a time.

    - `path` is a network file, a run folder, or a `Run`, which gives its best network. `"pong"`,
      `"breakout"` and `"qbert"` name the networks that come with glueq.
    - `test_epsilon` is the share of actions that are random, and `seed` fixes every random choice.
    - `test_policy="behaviour"` samples PPO's policy or a table's softmax, and `"final"` takes the
      best action. By default PPO plays as it did in its run's evaluations. A table is greedy by
      default, unless you give it a `softmax_beta`.
    - `device` is `"cpu"`, `"cuda"`, `"cuda:N"` or `"auto"`.
    - If the network was trained with your own `encoder` or `network_module`, pass that again.

    If the network was trained behind wrappers, choose one of these:

    - Wrap your environment in the same way, and pass it as `env`. Its wrappers get back what they
      learnt in training, and they learn no more.
    - Pass `waive_wrappers=True` to promise that you apply the wrappers yourself.
    - Pass `unnormalised=True` to promise that you apply every wrapper but `NormalizeObservation`.
      The policy then normalises the observations.

    `path` may also be a callback's `progress`. `weights` then means the same as in `load_network`,
    and with `waive_wrappers=True` the policy takes observations as the agent gets them.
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
    """Draw a figure as `glueq plot` does, and return it as a Matplotlib figure.

    Each of `runs` is a `Run`, a path, or a list of those. The command's flags are keywords here, as
    in `plot("runs", kind="aggregates")`. The function writes a file only if you pass `out`. `label`
    may be a dictionary from the arms' names to their labels.
    """
    from glueq.cli.flags import read_keywords, read_paths
    from glueq.config.commands import PLOT_OPTIONS
    from glueq.reports.plot import make_plot

    return make_plot(read_paths(runs), read_keywords(options, PLOT_OPTIONS))


def report(*runs: Runs, **options: Any) -> dict[str, Any]:
    """Compare runs as `glueq report` does, and return the data that its `--json` prints.

    The command's flags are keywords here. The function writes the HTML page only if you pass `out`,
    and the tables and figures only if you pass `export`.

    An *estimate* is a list `[value, low, high]`. Its two ends are None where there is no interval.
    Along a curve, each of the three is itself a list. The result has these keys:

    - `aggregates` has an estimate of each arm's `iqm`, `median`, `mean` and `optimality_gap`.
    - `scores` is `{ARM: {GAME: [a score for each seed]}}`, with human-normalised scores.
      `raw_scores` has the same form, in points.
    - `warnings` is a list of sentences.
    - `comparisons` has a dictionary for each set of arms that can be compared.

    Each comparison has these keys:

    - `protocol`, `frames`, `arms` and `games` say what is compared. `aggregated_games` lists the
      games that have a human score.
    - `probability_of_improvement` is `{ARM: {OTHER_ARM: estimate}}`. With more than four arms, each
      is compared only with the first. `differences` has the same form for each game.
    - `profiles` has the `thresholds` of the performance profiles, and each arm's `fractions`. This
      key and those below it need games that have a human score.
    - `against_frames` and `against_time` have each arm's `frames` or `seconds`, and its four
      aggregates at those points. There are up to 25 points, in the span that all its runs cover.
    - `beside_published` is there if a published baseline matches. It has the shared `games`, and
      the aggregates of the `arms` and the `baselines` on those games.
    """
    from glueq.cli.flags import read_keywords, read_paths
    from glueq.config.commands import REPORT_OPTIONS
    from glueq.reports.report import make_report

    return make_report(read_paths(runs), read_keywords(options, REPORT_OPTIONS))()


def _as_the_agent_sees(stored: "NetworkFile", is_meant: bool) -> "NetworkFile":
    """Prepare a callback's network for wrapped observations, if the user said that they are."""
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
    """Read a network, and refuse it if it might normalise observations a second time."""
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
