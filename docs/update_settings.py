"""Rewrites the tables of settings.md, from "Values that differ" on, from the code."""

from pathlib import Path
from statistics import mode

from msgspec import inspect as types

from glueq.agent.registry import DEFAULT, readers_of
from glueq.common.settings import flag
from glueq.config import presets
from glueq.config.options import OPTIONS, SCHEDULE_FLAGS, Option
from glueq.config.resolve import preset_values
from glueq.config.schema import TOPICS, RunConfig

PAGE = Path(__file__).with_name("settings.md")
FIRST_HEADING = "## Values that differ between presets"
PRESETS = {
    name: RunConfig.from_settings(preset_values(name)).to_settings() for name in presets.NAMES
}
PRESET_AGENTS = {name: preset_values(name).get("agent", DEFAULT) for name in presets.NAMES}


def readers(name: str) -> list[str]:
    """The built-in agents that have a setting; none if it is not specific to some."""
    return readers_of(SCHEDULE_FLAGS.get(name, name))


def shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:g}"
    return ", ".join(value) if isinstance(value, list) else str(value or "")


def defaults(option: Option) -> dict[str, str]:
    """Its value in each preset in which it is in force."""
    name = option.name
    if name in ("agent", "preset"):
        return {}
    return {preset: shown(values[name]) for preset, values in PRESETS.items() if name in values}


def table(*rows: list[str]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def preset_table(presets: list[str]) -> str:
    rows = []
    for name, option in OPTIONS.items():
        values = defaults(option)
        if len(set(values.values())) > 1 and any(map(values.get, presets)):
            usual = mode(values[preset] for preset in presets if preset in values)
            cells = [values.get(preset, "·") for preset in presets]
            others = ("" if cell == usual else cell or "none" for cell in cells)
            rows.append([f"`{name}`", usual or "none", *others])
    return table(["Setting", "Usually", *presets], *rows)


def flag_row(option: Option, usual_readers: list[str]) -> list[str]:
    default, *others = set(defaults(option).values()) or [shown(option.default)]
    meaning = option.description.replace("|", "\\|")
    if isinstance(option.kind, types.LiteralType) and option.name != "preset":
        meaning += ": " + ", ".join(map(str, option.kind.values))
    agents = readers(option.name)
    own = "" if agents == usual_readers else ", ".join(agents) or "any"
    return [f"`{flag(option.name)}`", "varies" if others else default, meaning, own]


def flag_table(options: list[Option]) -> str:
    usual = list(mode(tuple(readers(option.name)) for option in options))
    header = ["Flag", "Default", "Meaning", f"Agents, unless {', '.join(usual) or 'any'}"]
    rows = [header, *(flag_row(option, usual) for option in options)]
    if any(row[-1] for row in rows[1:]):
        return table(*rows)
    return f"For {', '.join(usual)}.\n\n" * bool(usual) + table(*(row[:-1] for row in rows))


def page() -> str:
    parts = [
        FIRST_HEADING,
        "An empty cell means the usual value, and a dot that the setting is not in force.",
        "### DQN's presets",
        preset_table([name for name, agent in PRESET_AGENTS.items() if agent == DEFAULT]),
        "### The other agents' presets",
        preset_table([name for name, agent in PRESET_AGENTS.items() if agent != DEFAULT]),
        "## Every setting",
        "[deep_q_rl's other spellings](deep_q_rl.md#flags) work too.",
    ]
    for heading in TOPICS.values():
        options = [option for option in OPTIONS.values() if option.heading == heading]
        parts += [f"### {heading}", flag_table(options)]
    return PAGE.read_text("utf-8").partition(FIRST_HEADING)[0] + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
