"""What a Python program hands to a run: arguments of any size, and the ids that it registered."""

import math
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from unruly import TABLE, Coin, Configured

import glueq
from glueq.common import user_arguments
from glueq.common.user_arguments import parse_argument
from glueq.config.options import read_settings

from plugin_support import column, evaluate, write
from support import outcome, train_in_process

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.text().map(Path)
    | st_numpy.arrays(st_numpy.scalar_dtypes(), st_numpy.array_shapes(min_dims=0, min_side=0)),
    lambda each: st.lists(each) | st.lists(each).map(tuple) | st.dictionaries(st.text(), each),
    max_leaves=6,
)


@pytest.fixture(autouse=True)
def draw_no_figures(monkeypatch):
    monkeypatch.setattr("glueq.launch.policy_export.export_if_tabular", lambda *_: None)


@given(VALUES)
def test_an_argument_comes_back_as_it_was_given(value):
    (argument,) = read_settings({"env_arg": {"key": value}})["env_arg"]
    assert read_settings({"env_arg": [argument]})["env_arg"] == [argument]  # as a role reads it
    assert repr(parse_argument(argument)[1]) == repr(value)


@pytest.mark.parametrize("text", ["Path(open('x'))", "array('O', (1,), 'AAAAAAAAAAA=')", "f('a')"])
def test_no_other_call_is_made(text):
    assert parse_argument(f"key={text}") == ("key", text)


def test_large_arguments_paths_and_arrays_train_resume_and_play():
    source = """
import math, pathlib
from unruly import Coin

class Market(Coin):
    def __init__(self, prices, grid, folder, limit):
        assert prices == [n / 7 for n in range(100_000)] and limit == math.inf
        assert (grid.dtype, grid[1, 2], folder) == ("float32", 5, pathlib.Path("data"))
"""
    write("market.py", source)
    arguments = {
        "prices": [n / 7 for n in range(100_000)],
        "grid": np.arange(6, dtype=np.float32).reshape(2, 3),
        "folder": Path("data"),
        "limit": math.inf,
    }
    run = glueq.train(env="market.py:Market", env_arg=arguments, **TABLE)
    assert len(train_in_process(resume=run, epochs=2).results) == 2
    assert evaluate(run.path)["lengths"] == [3] * 3


def test_an_argument_that_cannot_be_stored_is_refused_before_training(monkeypatch):
    with pytest.raises(ValueError, match=r"score of env_arg .* holds a function.*partial"):
        glueq.train(env=Configured, env_arg={"score": [lambda: 1]})
    monkeypatch.setattr(user_arguments, "MAX_ARGUMENT_BYTES", 2**20)
    with pytest.raises(ValueError, match="takes 2 MiB as text, and the limit is 1 MiB"):
        glueq.train(env=Configured, env_arg={"prices": np.zeros(200_000)})
    assert not Path("results").exists()


@pytest.fixture
def register(monkeypatch):
    def register(id_, entry_point):
        spec = gymnasium.envs.registration.EnvSpec(id_, entry_point, max_episode_steps=2)
        monkeypatch.setitem(gymnasium.registry, id_, spec)

    return register


def test_an_id_that_the_program_registered_trains_and_resumes(register):
    register("Coin-v0", lambda: Coin())
    run = glueq.train(env="Coin-v0", **TABLE)
    glueq.train(resume=run, epochs=2, quiet=True)
    assert set(column(run.path, "length")) == {2}
    assert outcome(run) == outcome(train_in_process(env="coin", **TABLE | {"epochs": 2}))


def test_a_registration_reaches_other_processes_even_in_place_of_gymnasiums_own(register):
    register("FrozenLake-v1", Coin)  # whose module only this process's path leads to
    run = glueq.train(env="FrozenLake-v1", env_processes=2, **TABLE)
    assert set(column(run.path, "length")) == {2}
    assert run.statistics["best_score"] == 2


def test_a_spec_may_name_the_calling_script(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Coin", Coin, raising=False)
    assert glueq.train(env="__main__:Coin", **TABLE).statistics["steps"] == 200
