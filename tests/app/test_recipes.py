"""What presets and protocols come to: beside other flags, and in files from before a retuning."""

import json
import pickle
import re
import tomllib
from pathlib import Path

import pytest

from glueq.agent import config as agent
from glueq.config.options import OPTIONS, names_in, read_settings
from glueq.config.protocols import protocol_name
from glueq.launch import peers
from glueq.launch.request import make_request
from glueq.sweeps.config import SweepSettings
from glueq.sweeps.folder import SweepFolder
from glueq.sweeps.grid import SweepRun
from glueq.sweeps.planning import plan_runs

from support import ROOT, TINY_ATARI, logged, outcome, read_csv, train_in_process

RELEASED = ROOT / "tests/data/formats/fast-v1.toml"
OLD_FAST = ROOT / "examples/fast_0.1.toml"
STORED = tomllib.loads(RELEASED.read_text())
LEARNING = set(names_in(*agent.GROUPS)) - {*names_in(agent.ComputeSettings), "keep_colour"}
ADDED = LEARNING - STORED.keys() - {"preprocessing_version"}
BRIEF = TINY_ATARI | {"replay_start_size": 32, "test_length": 0}


def resolved(**flags):
    request = make_request(read_settings(flags))
    return request.resolve(peers.describe_environment(request)).to_settings()


def check_is_the_old_fast(settings, but=()):
    expected = {name: STORED.get(name, OPTIONS[name].default) for name in LEARNING - set(but)}
    assert {name: settings[name] for name in expected} == expected


def as_released(run):
    """Take out of a run's files the settings that 0.1.0 did not have."""

    def without_added(settings):
        return {name: value for name, value in settings.items() if name not in ADDED}

    (run / "config.toml").write_text(
        "".join(
            line
            for line in (run / "config.toml").read_text().splitlines(keepends=True)
            if line.partition(" =")[0] not in ADDED
        )
    )
    record = json.loads((run / "run.json").read_text())
    record["settings"] = without_added(record["settings"])
    (run / "run.json").write_text(json.dumps(record))
    network = pickle.loads((run / "network_best.pkl").read_bytes())
    network["settings"] = without_added(network["settings"])
    (run / "network_best.pkl").write_bytes(pickle.dumps(network))
    return run


@pytest.mark.parametrize("config", [RELEASED, OLD_FAST])
def test_a_released_config_and_the_changelogs_file_both_give_the_old_fast(config):
    check_is_the_old_fast(resolved(config=config))


def test_make_run_keeps_every_setting_of_its_config():
    (named,) = re.findall(r"launcher.py .*--config ([\w/.]+)", (ROOT / "Makefile").read_text())
    written = tomllib.loads((ROOT / named).read_text())
    settings = resolved(config=ROOT / named)
    assert written.items() <= settings.items()
    assert settings["n_step_schedule"] == settings["discount_schedule"] == ""


def test_a_released_run_and_its_network_go_on_under_the_old_fast():
    whole = train_in_process(config=OLD_FAST, **BRIEF)
    halted = as_released(train_in_process(config=OLD_FAST, **BRIEF | {"epochs": 1}).path)
    check_is_the_old_fast(resolved(nn_file=halted / "network_best.pkl"), but=BRIEF)
    assert outcome(train_in_process(resume=halted, epochs=2)) == outcome(whole)


def test_a_released_sweep_is_finished_under_the_recipe_that_it_began_with():
    folder, settings = SweepFolder(Path("sweep")), BRIEF | {"rom": "pong", "epochs": 1}
    runs = [SweepRun("", "pong", seed, settings | {"seed": seed}) for seed in (1, 2)]
    with folder.held():
        folder.write_request(runs[0].name, runs[0].settings)
    as_released(
        train_in_process(config=OLD_FAST, **runs[0].settings, run_dir=folder.run(runs[0].name)).path
    )
    done, left = plan_runs(runs, folder, SweepSettings())
    assert (done.action, left.action) == ("skip", "start")
    check_is_the_old_fast(resolved(**left.request), but=BRIEF)

    folder.write_request(runs[1].name, left.request)
    train_in_process(**left.request, run_dir=folder.run(runs[1].name))
    assert {each.action for each in plan_runs(runs, folder, SweepSettings())} == {"skip"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"atoms": 51}, {"hl_gauss": 0, "atom_spacing": "even", "value_max": 10}),
        ({"quantiles": 8}, {"atoms": 0, "hl_gauss": 0}),
        ({"quantiles": 8, "preset": "rainbow"}, {"atoms": 0}),
        ({"rewards": "raw"}, {"atoms": 0, "hl_gauss": 0}),
        ({"clip_delta": 0}, {"atoms": 0}),
        ({"discount": 1}, {"atoms": 0}),
        ({"discount": 0.998}, {"atoms": 45, "value_min": -500, "value_max": 500}),
        ({"discount_schedule": "linear(0.9, 0.995, 9)"}, {"value_max": 200}),
        ({"update_rule": "sgd"}, {"weight_decay": 0}),
        ({"update_rule": "Adam"}, {"weight_decay": 0.1}),
        ({"n_step": 2}, {"n_step_schedule": ""}),
        ({"discount": 0.99}, {"discount_schedule": ""}),
        ({"act_with_average": False}, {"latest_share": 0}),
        ({"tightening": "blend"}, {"atoms": 0, "munchausen": 0, "n_step_schedule": ""}),
        ({"loss": f"{ROOT}/examples/munchausen.py:loss"}, {"atoms": 0, "munchausen": 0}),
        ({"augmentation": f"{ROOT}/examples/spr.py:shift"}, {"random_shift": 0}),
    ],
    ids=str,
)
def test_the_presets_parts_give_way_to_flags(flags, expected):
    assert expected.items() <= resolved(**flags).items()


@pytest.mark.parametrize(
    ("flags", "name", "schedule"),
    [
        ({}, "atari-100k", (1, 100_000, 100)),
        ({"test_episodes": 30, "epochs": 5}, "atari-100k", (5, 20_000, 30)),
        ({"steps_per_epoch": 10_000, "preset": "nature"}, "atari-100k", (10, 10_000, 100)),
        ({"agent": "random"}, "atari-100k", (1, 100_000, 100)),
        ({"epochs": 3}, "fast", (3, 33_334, 100)),
        ({"epochs": 5, "test_every": 2}, "fast", (5, 20_000, 100)),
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
        ({"config": OLD_FAST}, 100_000),
        ({"epochs": 5, "steps_per_epoch": 100_000}, 500_000),
    ],
    ids=str,
)
def test_atari_100k_reserves_no_more_replay_than_it_can_fill(flags, transitions):
    assert resolved(rom="pong", protocol="atari-100k", **flags)["max_history"] == transitions
