"""`glueq check-env`"""

import textwrap
from collections.abc import Sequence

from glueq.common.errors import BadInputError, RoleFailedError
from glueq.common.stopping import StopRequest
from glueq.environment.checker import Finding, count
from glueq.flags import Parser
from glueq.terminal import say

_FLAGS = ("env_arg", "wrapper", "single_instance", "process_per_copy")
_INDENT = " " * 18


def main(arguments: Sequence[str]) -> int:
    description = "Play an environment at random, and say what to change before training on it."
    parser = Parser("check-env", description, _FLAGS, usage="SPEC ")
    parser.add_argument("env", metavar="SPEC", help="a Gymnasium id, file.py:Name or module:Name")
    flags = parser.read(arguments)
    if not flags["env"]:
        raise BadInputError("check-env needs a SPEC, such as CartPole-v1 or file.py:Name")

    from glueq.checking import check_environment
    from glueq.request import make_request

    levels = []
    try:
        with StopRequest().reporting_stalls():
            for finding in check_environment(make_request(flags)):
                levels.append(finding.level)
                say(_as_text(finding))
    except RoleFailedError as failure:  # it could not even be made, or closed
        raise BadInputError(str(failure)) from None
    if problems := levels.count("problem"):
        say(f"\nIt cannot be trained as it is: {count(problems, 'problem')}.")
        return BadInputError.exit_status
    warnings = levels.count("warning")
    caveat = f", with {count(warnings, 'warning')}" if warnings else ""
    say(f"\nIt can be trained{caveat}.")
    return 0


def _as_text(finding: Finding) -> str:
    text = finding.text + (f"\n-> {finding.change}" if finding.change else "")
    return f"{finding.level:<9}{finding.topic:<9}{textwrap.indent(text, _INDENT).lstrip()}"
