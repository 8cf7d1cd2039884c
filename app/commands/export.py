"""`glueq export`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from glueq.analysis.outputs import check_output, landing
from glueq.common.settings import Settings, about
from glueq.deployment import Source, parser_for
from glueq.looking.notices import notice
from glueq.storage.files import with_home, writing
from glueq.terminal import say


class ExportSettings(Settings, frozen=True):
    """Export"""

    out: Annotated[str, about("the .onnx file; by default NETWORK's name, in this folder")] = ""


def main(arguments: Sequence[str]) -> int:
    description = "Write a network as ONNX, with its input scaling, and check it in onnxruntime."
    flags = parser_for("export", description, ExportSettings).read(arguments)
    name = Path(with_home(flags["network"])).resolve().name
    out = Path(flags.get("out") or name.removesuffix(".gz").removesuffix(".pkl") + ".onnx")
    check_output(out, [".onnx"])
    source, stored = Source.open(flags, notice)

    from glueq.agent.deploy.onnx_export import CHECKED_ROWS, export

    exported = export(stored, source.settings.module)
    with landing(out) as partial, writing(out):
        partial.write_bytes(exported.content)
    lines = [
        f"Wrote {out}: {len(exported.content) / 1000:,.0f} kB",
        *(f"Input: {each}" for each in exported.inputs),
        *(f"Output: {each}" for each in exported.outputs),
    ]
    if exported.steps_outside:
        lines.append(f"Outside the graph: {'; '.join(exported.steps_outside)}")
    lines.append(
        f"On {CHECKED_ROWS} random inputs, onnxruntime and glueq differ by at most "
        f"{exported.difference:.1g}"
    )
    say("\n".join(lines))
    return 0
