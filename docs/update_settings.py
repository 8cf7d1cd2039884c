"""Rewrites the tables of settings.md, from "Values that differ" on, from the code."""

from pathlib import Path

from msgspec import inspect as types

from glueq.common.settings import flag
from glueq.config.options import GROUPS, OPTIONS, Option
from glueq.config.resolve import preset_values

PAGE = Path(__file__).with_name("settings.md")
FIRST_HEADING = "## Values that differ between presets"
PRESETS = {
    name: preset_values(name)
    for name in ("fast", "dqn", "large", "nature", "nips", "rainbow", "vectors", "pictures")
}


def shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:g}"
    return str(value or "")


def preset_cells(option: Option) -> list[str]:
    return [shown(values.get(option.name, option.default)) for values in PRESETS.values()]


def table(*rows: list[str]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def flag_row(option: Option) -> list[str]:
    cells, meaning = preset_cells(option), option.description.replace("|", "\\|")
    if isinstance(option.kind, types.LiteralType):
        meaning += ": " + ", ".join(map(str, option.kind.values))
    return [f"`{flag(option.name)}`", cells[0] if len(set(cells)) == 1 else "by preset", meaning]


def page() -> str:
    differing = [
        [name, *cells]
        for name, each in OPTIONS.items()
        if len({*(cells := preset_cells(each))}) > 1
    ]
    parts = [FIRST_HEADING, table(["Setting", *PRESETS], *differing), "## Every setting"]
    parts.append("deep_q_rl's other spellings are listed in [deep_q_rl.md](deep_q_rl.md).")
    for group in GROUPS:
        rows = [flag_row(option) for option in OPTIONS.values() if option.group is group]
        parts += [f"### {group.__doc__}", table(["Flag", "Default", "Meaning"], *rows)]
    return PAGE.read_text("utf-8").partition(FIRST_HEADING)[0] + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
