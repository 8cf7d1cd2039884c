"""`glueq eval`"""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from glueq.evaluation import Evaluation, EvaluationSettings, evaluate
from glueq.flags import Parser
from glueq.looking.settings import NETWORK_HELP, PLAY_FLAGS
from glueq.options import names_in, options_of
from glueq.settings import ProcessSettings
from glueq.terminal import say

_FLAGS = (*PLAY_FLAGS, "test_envs", "pause", "display_screen", *names_in(ProcessSettings))


def main(arguments: Sequence[str]) -> int:
    description = "Score a network on whole games, played as in its own tests unless flags differ."
    parser = Parser("eval", description, [], usage="NETWORK ")
    parser.add_argument("network", metavar="NETWORK", help=NETWORK_HELP)
    for option in options_of(EvaluationSettings).values():
        parser.add_option(option)
    parser.add_settings(_FLAGS)
    flags = parser.read(arguments)
    network, own = Path(flags.pop("network")), EvaluationSettings.take_from(flags)

    with contextlib.redirect_stdout(sys.stderr):  # what an environment prints is not the result
        result = evaluate(
            network, flags, own.episodes, lambda text: say(f"glueq: {text}", sys.stderr)
        )
    say(json.dumps(dataclasses.asdict(result)) if own.json else _as_text(result))
    return 0


def _as_text(result: Evaluation) -> str:
    protocol = f"protocol {result.protocol}, " if result.protocol else ""
    if result.softmax_beta is not None:
        protocol += f"the behaviour policy with β {result.softmax_beta:g}, "
    error = (
        "" if result.standard_error is None else f" ± {result.standard_error:.2f} (standard error)"
    )
    spread = f"from {min(result.scores):g} to {max(result.scores):g}"
    lines = [
        f"{result.environment}: {result.episodes} game{'s' * (result.episodes != 1)}, "
        f"{protocol}ε {result.test_epsilon:g}, {result.frames:,} frames",
        f"Mean score: {result.mean:.2f}{error}, {spread}",
    ]
    if result.human_normalised is not None:
        lines.append(f"Human-normalised: {result.human_normalised:.1%}")
    if result.capped_episodes:
        lines.append(f"{result.capped_episodes} stopped at the cap of {result.frame_cap:,} frames")
    return "\n".join(lines)
