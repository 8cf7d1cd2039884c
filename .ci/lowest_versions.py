"""Print each of glueq's dependencies pinned to the lower bound that pyproject.toml gives it."""

import tomllib
from pathlib import Path

LEFT_OUT_PACKAGES = (
    "torch",  # another version is a download of gigabytes
    "minari[hdf5]",  # it needs NumPy 2, which glueq itself does not
)
LEFT_OUT_EXTRAS = ("bench", "dev")  # they are for developers


def lowest_pins(project: dict) -> list[str]:
    """A requirement without exactly one lower bound is an error."""
    extras = project["optional-dependencies"]
    optional = [each for name in extras if name not in LEFT_OUT_EXTRAS for each in extras[name]]
    bounds = (requirement.split(">=") for requirement in {*project["dependencies"], *optional})
    return sorted(f"{name}=={version}" for name, version in bounds if name not in LEFT_OUT_PACKAGES)


if __name__ == "__main__":
    text = (Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8")
    print(*lowest_pins(tomllib.loads(text)["project"]), sep="\n")
