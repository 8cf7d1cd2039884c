"""Each way to install glueq, into a new virtual environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT, TINY_ATARI, flags

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")

ROLES = ("agent", "environment", "experiment")
NO_COMPILER = {"CC": "false", "CXX": "false"}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, without build leftovers."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists() and not name.startswith(("tests/", "results/")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """A folder with an sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    run(*build, env=os.environ | NO_COMPILER)
    return folder


def package_files(source):
    """Where each file of the packages is in the checkout, and where it is installed."""
    places = {}
    for name in run("git", "ls-files", "src", *ROLES, cwd=source).splitlines():
        if not (source / name).is_symlink():
            places[name] = name.removeprefix("src/") if name.startswith("src/") else f"glueq/{name}"
    return places


def installed_files(source):
    return sorted(package_files(source).values())


def without_built_files(names):
    return sorted(name for name in names if "-info/" not in name and not name.endswith(".pyc"))


def clone_as_on_windows(source):
    run("git", "clone", "-c", "core.symlinks=false", source, "clone")
    assert all(Path("clone/src/glueq", role).is_file() for role in ROLES)
    return Path("clone").absolute()


def new_environment():
    """It sees this one's packages, to save downloading them, but not its editable glueq."""
    venv.create("venv")
    paths = sysconfig.get_paths("venv", vars={"base": str(Path("venv").absolute())})
    dependencies = Path(pytest.__file__).parent.parent
    Path(paths["purelib"], "dependencies.pth").write_text(str(dependencies))
    return Path(paths["scripts"]), Path(paths["purelib"])


@pytest.mark.long
def test_the_wheel_holds_each_file_once(source, dist):
    (wheel,) = dist.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert without_built_files(archive.namelist()) == installed_files(source)


@pytest.mark.long
def test_the_sdist_holds_each_file_once(source, dist):
    (sdist,) = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = [member.name.partition("/")[2] for member in archive if not member.isdir()]
    in_folders = [name for name in names if "/" in name]
    assert without_built_files(in_folders) == sorted(package_files(source))


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "sdist", "git", "windows", "windows, editable"])
def test_glueq_trains_beside_a_users_own_agent_py(source, origin, request):
    scripts, packages = new_environment()
    arguments = {
        "wheel": lambda: request.getfixturevalue("dist").glob("*.whl"),
        "sdist": lambda: request.getfixturevalue("dist").glob("*.tar.gz"),
        "git": lambda: [f"git+{source.as_uri()}"],
        "windows": lambda: [clone_as_on_windows(source)],
        "windows, editable": lambda: ["--editable", clone_as_on_windows(source)],
    }[origin]()
    # One build in an environment of its own shows that pyproject.toml names all that it needs.
    isolation = [] if origin == "git" else ["--no-build-isolation"]
    pip = [scripts / "python", "-m", "pip", "install", "-c", ROOT / "constraints.txt"]
    variables = os.environ | NO_COMPILER
    run(*pip, *isolation, "--ignore-installed", "--no-deps", *arguments, env=variables)
    home = Path("clone").absolute() if "editable" in origin else packages
    if home == packages:
        files = [
            path.relative_to(home).as_posix() for path in home.glob("*/**/*") if path.is_file()
        ]
        assert without_built_files(files) == installed_files(source)

    for name in (*ROLES, "random"):
        Path(f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    settings = TINY_ATARI | {"epochs": 1, "steps_per_epoch": 120, "test_length": 0}
    if origin == "wheel":  # the kernels are compiled afresh, with no program to be found
        variables |= {"XDG_CACHE_HOME": str(Path("cache").absolute()), "PATH": str(scripts)}
    said = run(scripts / "glueq", "train", *flags(**settings, device="cpu"), env=variables)
    assert "Finished after 120 steps" in said
    assert "torch kernels" not in said
    assert said.count("compiling the CPU kernels") == (origin == "wheel")
    program = "import glueq.agent; print(glueq.agent.__file__)"
    assert Path(run(scripts / "python", "-P", "-c", program).strip()).is_relative_to(home)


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
