import sys
import tomllib
from pathlib import Path

import pytest

from glueq.cli import main
from glueq.common.extras import EXTRAS, has_extra

from support import ROOT

TRAIN = ["train", "--env=glueq/Tiger-v0", "--transport=in-process"]


def test_every_extra_of_the_package_is_known_and_comes_with_dev():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() - {"dev", "bench"} == EXTRAS.keys()
    assert all(map(has_extra, EXTRAS))


@pytest.mark.parametrize(
    ("extra", "module", "arguments"),
    [
        ("wandb", "wandb", [*TRAIN, "--wandb"]),
        ("mlflow", "alembic", [*TRAIN, "--mlflow"]),
        ("tensorboard", "tensorboard", [*TRAIN, "--tensorboard"]),
        ("minari", "minari", [*TRAIN, "--demonstrations=tiger/expert-v0"]),
        ("minari", "h5py", ["record", "pong", "--minari=pong-v0"]),
        ("optuna", "optuna", ["sweep", "--n-step=1..5"]),
        ("wandb", "wandb", ["sweep", "--wandb", "--dry-run"]),
        ("onnx", "onnxscript", ["export", "pong"]),
    ],
)
def test_a_missing_extra_says_how_to_install_it(extra, module, arguments, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f'needs the {extra} extra: run pip install ".[{extra}]"' in line
    assert not list(Path().iterdir())


def test_a_folder_of_the_same_name_is_not_the_library(monkeypatch):
    Path("absent_tracker").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(EXTRAS, "wandb", ("absent_tracker",))
    assert not has_extra("wandb")
