"""From a wheel and from a git URL, into a new virtual environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT, TINY_ATARI, flags

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, without build leftovers."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file() and not name.startswith(("tests/", "results/")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


def new_environment():
    """It sees this one's packages, to save downloading them, but not its editable glueq."""
    venv.create("venv")
    paths = sysconfig.get_paths("venv", vars={"base": str(Path("venv").absolute())})
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return Path(paths["scripts"])


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git", "git, with no compiler"])
def test_glueq_trains_beside_a_users_own_agent_py(source, origin, monkeypatch):
    scripts, requirement = new_environment(), f"git+{source.as_uri()}"
    monkeypatch.setenv("CXXFLAGS", "-O0")  # it halves the time to build
    if "no compiler" in origin:
        monkeypatch.setenv("CC", "false")
        monkeypatch.setenv("CXX", "false")
    # One build in an environment of its own shows that pyproject.toml names all that it needs.
    isolation = [] if "no compiler" in origin else ["--no-build-isolation"]
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source)
        (requirement,) = Path("dist").glob("*.whl")
        packages = {name.partition("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert {name for name in packages if "-info" not in name} == {"glueq", "rlglue"}
    pip = [scripts / "python", "-m", "pip", "install", "-c", ROOT / "constraints.txt"]
    run(*pip, *isolation, "--ignore-installed", "--no-deps", requirement)

    for name in ("agent", "environment", "experiment", "random"):
        Path(f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    settings = TINY_ATARI | {"epochs": 1, "steps_per_epoch": 120, "test_length": 0}
    said = run(scripts / "glueq", "train", *flags(**settings, device="cpu"))
    assert "Finished after 120 steps" in said
    is_built = bool(shutil.which(os.environ.get("CXX", "c++"))) and "no compiler" not in origin
    assert ("torch kernels" in said) != is_built
    assert said.count("install a C++ compiler") == (not is_built)
    location = run(scripts / "python", "-P", "-c", "import glueq; print(glueq.__file__)")
    assert Path(location.strip()).is_relative_to(scripts.parent)


def test_before_installation_the_launcher_says_how_to_install():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        [sys.executable, "-S", ROOT / "launcher.py"],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert result.returncode == 1
    assert "make run" in result.stderr
    assert "Traceback" not in result.stderr
