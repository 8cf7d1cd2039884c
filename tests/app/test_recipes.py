"""What presets and protocols come to."""

import re
import tomllib

import pytest

from glueq.config.options import read_settings
from glueq.config.protocols import protocol_name
from glueq.launch import peers
from glueq.launch.request import make_request

from support import ROOT, logged, read_csv, train_in_process


def resolved(**flags):
    request = make_request(read_settings(flags))
    return request.resolve(peers.describe_environment(request)).to_settings()


def test_make_run_keeps_every_setting_of_its_config():
    (named,) = re.findall(r"launcher.py .*--config ([\w/.]+)", (ROOT / "Makefile").read_text())
    written = tomllib.loads((ROOT / named).read_text())
    assert written.items() <= resolved(config=ROOT / named).items()


@pytest.mark.parametrize(
    ("flags", "name", "schedule"),
    [
        ({}, "atari-100k", (1, 100_000, 100)),
        ({"test_episodes": 30, "epochs": 5}, "atari-100k", (5, 20_000, 30)),
        ({"steps_per_epoch": 10_000, "preset": "nature"}, "atari-100k", (10, 10_000, 100)),
        ({"agent": "random"}, "atari-100k", (1, 100_000, 100)),
        ({"epochs": 3}, "fast", (3, 33_334, 100)),
        ({"epochs": 5, "test_every": 2}, "atari-100k", (5, 20_000, 100)),
        ({"max_steps": 99_999}, "fast", (1, 100_000, 100)),
        ({"target_score": 0}, "fast", (1, 100_000, 100)),
        ({"repeat_action_probability": 0.25}, "custom", (1, 100_000, 100)),
    ],
    ids=str,
)
def test_only_a_run_of_100_000_steps_and_a_last_evaluation_is_atari_100k(flags, name, schedule):
    settings = resolved(protocol="atari-100k", **flags)
    assert protocol_name(settings) == name
    assert (settings["epochs"], settings["steps_per_epoch"], settings["test_episodes"]) == schedule


@pytest.mark.parametrize("preset", ["der", "drq"])
def test_the_baselines_follow_atari_100k(preset):
    assert protocol_name(resolved(preset=preset)) == "atari-100k"


def test_ders_noise_begins_as_small_as_dopamines():
    assert resolved(preset="der")["noisy"] == 0.1


def test_a_run_that_leaves_atari_100k_says_why():
    with logged() as messages:
        train_in_process(protocol="atari-100k", max_steps=8, test_envs=1, test_episodes=1)
    assert "the run's score will be no Atari-100k score, since it trains for 8 steps" in messages


@pytest.mark.long
def test_atari_100k_ends_on_its_exact_step_with_whole_games():
    run = train_in_process(protocol="atari-100k", agent="random", num_envs=7, test_episodes=3)
    (row,) = read_csv(run.path / "results.csv")
    assert (row["step"], row["num_episodes"], row["protocol"]) == ("100000", "3", "atari-100k")
    assert float(row["reward_per_epoch"]) < -18


@pytest.mark.parametrize(
    ("flags", "transitions"),
    [
        ({}, 110_000),
        ({"epochs": 5}, 110_000),
        ({"max_history": 300_000}, 300_000),
        ({"config": ROOT / "examples/pong.toml"}, 50_000),
        ({"epochs": 5, "steps_per_epoch": 100_000}, 500_000),
    ],
    ids=str,
)
def test_atari_100k_reserves_no_more_replay_than_it_can_fill(flags, transitions):
    assert resolved(rom="pong", protocol="atari-100k", **flags)["max_history"] == transitions
