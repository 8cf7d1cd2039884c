"""Lists the packages. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

# src/glueq links to the three roles' folders for the sake of editors and type checkers. A clone on
# Windows may have plain files in place of the links, so the build names the folders themselves.
ROLES = {f"glueq.{name}": name for name in ("agent", "environment", "experiment")}
PACKAGES = {*find_packages("src"), *ROLES} | {
    f"{role}.{child}" for role, folder in ROLES.items() for child in find_packages(folder)
}

setup(
    package_dir={"": "src", **ROLES},
    packages=sorted(PACKAGES),
    package_data={
        "glueq": ["py.typed", "trained/*.pkl"],
        "glueq.config.presets": ["*.toml"],
        "glueq.experiment": ["*.csv"],
        "glueq.analysis": ["*.html", "*.css"],
        "glueq.analysis.published": ["*.csv", "*.md", "*.toml"],
    },
)
