"""An arm's label names the settings in which it really differs."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.analysis.labels import labels_of
from glueq.cli.flags import Parser
from glueq.common.settings import flag
from glueq.config.options import OPTIONS
from glueq.glue.messages import Task
from glueq.glue.spaces import FRAME_SPACE, Discrete
from glueq.launch.request import make_request
from glueq.reports.study import read_arms
from glueq.storage.stored_config import write_stored_config

from support import ROOT

OF_PROTOCOL = {"test_epsilon", "test_frame_cap"}
CONTROL = {
    **{"agent": "dqn", "preset": "fast", "protocol": "fast"},
    **{"n_step": "3", "replay": "prioritised", "priority_exponent": "0.6"},
    **{"test_episodes": "30", "test_epsilon": "0.001", "test_frame_cap": "108000"},
}


def labels(*changes):
    """Those of the control and of an arm for each change. None takes a setting out of force."""
    arms = [{k: v for k, v in (CONTROL | each).items() if v is not None} for each in ({}, *changes)]
    return labels_of(arms, OF_PROTOCOL)


def test_the_published_ablation():
    folders = ["no-munchausen", "uniform-replay", "no-hl-gauss"]
    paths = ["atari-100k", *(f"ablation/{name}" for name in folders)]
    arms = read_arms([ROOT / "benchmarks" / "results" / path for path in paths])
    assert [arm.label for arm in arms] == ["control", "munchausen=0.0", "replay=uniform", "atoms=0"]


def stored_run(folder, flags):
    """The files of a run on Pong with those flags, without the training."""
    request = make_request(Parser("train", "", OPTIONS).read(["--rom=pong", "--seed=1", *flags]))
    settings = request.resolve(Task("atari", "pong", FRAME_SPACE, Discrete(6))).to_settings()
    folder.mkdir()
    write_stored_config(folder / "config.toml", settings)
    (folder / "results.csv").write_text("epoch,step,reward_per_epoch\n1,100,3\n")
    return folder


@pytest.mark.parametrize(
    "change",
    [
        *("atoms=0", "atoms=51", "hl_gauss=0.0", "quantiles=32", "munchausen=0.0", "n_step=5"),
        *("replay=uniform", "update_rule=rmsprop", "target_tau=0.01", "average_steps=0"),
        *("test_epsilon=0.05", "game_mode=1", "protocol=dopamine", "preset=large", "agent=ppo"),
        "test_episodes=7",
    ],
)
def test_a_run_with_one_flag_is_labelled_by_that_flag(change):
    name, value = change.split("=")
    runs = stored_run(Path("a"), []), stored_run(Path("b"), [flag(name), value])
    first, second = read_arms(runs)
    assert second.label == change
    assert first.label.startswith(f"{name}=") and first.label.count("=") == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"replay": "uniform", "priority_exponent": None}, "replay=uniform"),
        ({"test_epsilon": "0.05", "protocol": "custom"}, "test_epsilon=0.05"),
        ({"test_epsilon": "0.05", "test_frame_cap": "1", "protocol": "nature"}, "protocol=nature"),
        ({"preset": "nips", "n_step": "1"}, "preset=nips"),
        ({"agent": "ppo", "preset": "ppo", "n_step": None}, "agent=ppo"),
        ({"guide": "a.pkl"}, "guide=a.pkl"),
        ({"test_episodes": "10"}, "test_episodes=10"),
        ({"test_episodes": "10", "n_step": "1"}, "n_step=1"),
    ],
)
def test_an_arm_that_differs_by_one_flag_is_labelled_by_that_flag(change, expected):
    assert labels(change)[1] == expected


def test_several_values_of_one_setting_leave_the_other_arms_labels_alone():
    found = labels({"n_step": "1"}, {"n_step": "5"}, {"priority_exponent": "1"})
    assert found == ["", "n_step=1", "n_step=5", "priority_exponent=1"]


VALUES = st.sampled_from(["a", "b", "custom", None])


@given(st.lists(st.dictionaries(st.sampled_from(list(CONTROL)), VALUES), max_size=6))
def test_arms_that_differ_get_different_labels(changes):
    arms = {tuple((CONTROL | each).items()) for each in ({}, *changes)}
    assert len(set(labels(*changes))) == len(arms)
