"""Other people's environments: found among installed packages, and read as far as they can be."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import glueq
from glueq.cli import main

from support import TINY, logged, outcome, run_glueq, train_in_process

REGISTER = "gymnasium.register({!r}, 'gymnasium.envs.classic_control:CartPoleEnv')\n"


def install(name, source, entry_points="", requires="gymnasium>=1"):
    """A distribution as pip leaves it, in a folder that `check` puts on the path."""
    package, info = Path("site", name), Path("site", f"{name}-1.dist-info")
    package.mkdir(parents=True)
    info.mkdir()
    (package / "__init__.py").write_text(
        f"import gymnasium\nopen('{name}.imported', 'w')\n{source}"
    )
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\nRequires-Dist: {requires}\n")
    (info / "RECORD").write_text(f"{name}/__init__.py,,\n")
    (info / "entry_points.txt").write_text(entry_points)


def check(name):
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    settings = ["--agent=random", "--epochs=1", "--steps-per-epoch=8", "--test-length=0"]
    return run_glueq("train", "--env", name, *settings, "--write=nothing", env=environment)


@pytest.mark.parametrize(
    ("name", "imported"),
    [("Arcade/Pole-v1", "arcade"), ("roads-v0", "roads"), ("grid-door", "grids")],
)
def test_an_installed_package_is_found_by_its_id_and_no_other_is_imported(name, imported):
    function = "def register():\n    " + REGISTER
    install("arcade", function.format("Pole-v1"), "[gymnasium.envs]\nArcade = arcade:register")
    install(
        "roads", function.format("roads-v0"), "[gymnasium.envs.__root__]\nroads = roads:register"
    )
    install("grids", REGISTER.format("Grid-Door-v0"))
    install("stranger", REGISTER.format("Grid-Door-v0"), requires="gymnasiumish")
    finished = check(name)
    assert finished.returncode == 0, finished.stderr
    assert [each.stem for each in Path().glob("*.imported")] == [imported]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("blocks/Falling", REGISTER.format("blocks/Falling")),
        (
            "cells-small-v0",
            "for size in ['small']:\n    " + REGISTER.replace("{!r}", 'f"cells-{size}-v0"'),
        ),
    ],
)
def test_an_id_is_found_without_a_version_or_put_together_in_any_module(name, source):
    install("cells_env", "")
    Path("site/cells_env/registry.py").write_text("import gymnasium\n" + source)
    Path("site/cells_env-1.dist-info/RECORD").write_text("cells_env/registry.py,,\n")
    install("grids", REGISTER.format("Grid-Door-v0"))
    finished = check(name)
    assert finished.returncode == 0, finished.stderr
    assert [each.stem for each in Path().glob("*.imported")] == ["cells_env"]


def test_a_broken_plug_in_is_named_only_if_the_id_is_not_found():
    install("roads", "import no_such_module", "[gymnasium.envs]\nroads = roads:register")
    install("grids", REGISTER.format("roads-v0"))
    assert check("roads-v0").returncode == 0
    finished = check("roads-v1")
    assert finished.returncode == 2
    assert "roads (ModuleNotFoundError: No module named 'no_such_module')" in finished.stderr


class Errand(gymnasium.Env):
    observation_space = spaces.Dict(
        mission=spaces.Text(9),
        view=spaces.Tuple([spaces.Sequence(spaces.Discrete(2)), spaces.Box(0, 1, (2,))]),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        view = self.np_random.random(2, np.float32)
        return {"mission": "go", "view": ((1, 0), view)}, float(action), view[0] < 0.2, False, {}


def test_parts_that_no_network_can_read_are_left_out_and_named():
    with logged() as messages:
        whole = train_in_process(env=Errand, **TINY)
    assert "'mission', 'view/0' is left out" in " ".join(messages)
    halted = train_in_process(env=Errand, **TINY | {"epochs": 1})
    assert outcome(train_in_process(resume=halted, env=Errand, epochs=2)) == outcome(whole)
    assert glueq.load_policy(whole).act(Errand().reset(seed=0)[0]) in (0, 1)
    assert main(["export", str(whole.path), "--out=errand.onnx"]) == 0
    with pytest.warns(UserWarning, match="'mission'"):
        glueq.Learner(Errand.observation_space, Errand.action_space)


def test_an_observation_with_nothing_to_read_is_refused():
    with pytest.raises(ValueError, match="not one that glueq can carry"):
        glueq.Learner(spaces.Dict(mission=spaces.Text(9)), spaces.Discrete(2))
