"""Lists the packages, and builds the C++. The rest is in pyproject.toml."""

import os
import shlex
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup

# src/glueq links to the three roles' folders for the sake of editors and type checkers. A clone on
# Windows may have plain files in place of the links, so the build names the folders themselves.
ROLES = {f"glueq.{name}": name for name in ("agent", "environment", "experiment")}
PACKAGES = {*find_packages("src"), *ROLES} | {
    f"{role}.{child}" for role, folder in ROLES.items() for child in find_packages(folder)
}

SOURCE = Path("agent/backends/native/src")
KERNELS = Pybind11Extension(
    "glueq.agent.backends.native._kernels",
    sorted(path.as_posix() for path in SOURCE.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCE.rglob("*.h")),
    cxx_std=17,
    # No -march: the source names its instruction sets. CXXFLAGS comes last, so that it wins.
    extra_compile_args=[
        *("-O3", "-fno-math-errno", "-ffp-contract=fast", "-pthread"),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ],
    extra_link_args=["-pthread"],
    optional=True,  # without a compiler, glueq runs on torch
)

ParallelCompile().install()
setup(
    ext_modules=[KERNELS],
    package_dir={"": "src", **ROLES},
    packages=sorted(PACKAGES),
    include_package_data=False,  # or the C++ source is installed too
    package_data={
        "glueq": ["py.typed", "*.pkl"],
        "glueq.agent.backends.native": ["*.pyi"],
        "glueq.config.presets": ["*.toml"],
        "glueq.experiment": ["*.csv"],
        "glueq.analysis": ["*.html", "*.css"],
        "glueq.analysis.published": ["*.csv", "*.md", "*.toml"],
    },
)
