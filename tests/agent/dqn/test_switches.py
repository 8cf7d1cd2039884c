"""Every switch, in whole runs: it changes the result, resumes exactly, and can be scored."""

import json
from pathlib import Path

import numpy as np
import pytest

import glueq
from glueq.agent.dqn.agent import QAgent
from glueq.cli import main

from support import ROOT, TINY_ATARI, flags, outcome, read_csv, run_glueq, train_in_process

MUNCHAUSEN = f"{ROOT}/examples/munchausen.py:loss"
MODULE = f"{ROOT}/tests/user_networks.py:Wide"
SMALL = {
    "epochs": 2,
    "steps_per_epoch": 160,
    "test_length": 0,
    "replay_start_size": 40,
    "max_history": 200,
    "batch_size": 8,
    "num_envs": 4,
    "update_frequency": 4,
    "freeze_interval": 24,
}
TAXI = SMALL | {"env": "Taxi", "frame_cap": 25, "test_frame_cap": 25}  # it masks its actions
PICTURES = SMALL | {"env": "glueq/Catch-v0"}
SWITCHES = {
    "no target": {"freeze_interval": -1},
    "target by episodes": {"freeze_episodes": 3, "freeze_interval": -1},
    "soft target": {"target_tau": 0.1, "freeze_interval": -1},
    "double": {"double_q": True},
    "squared": {"clip_delta": 0, "rewards": "raw"},
    "clipped norm": {"clip_gradient_norm": 0.01},
    "clipped values": {"clip_gradient_value": 0.001},
    "penalised": {"layer": ["8 tanh l1=0.1", "8 elu bias=none"], "l2": 0.1},
    "tightening penalty": {"tightening": "penalty", "n_step": 1},
    "tightening blend": {
        "tightening": "blend",
        "tightening_reach": 6,
        "tightening_weight": "linear(0.9, 0.2, 200)",
        "tightening_late": True,
        "tightening_earlier": True,
        "double_q": True,
    },
    "rainbow": {"atoms": 11, "noisy": 0.5, "double_q": True, "replay": "prioritised"},
    "quantiles": {"quantiles": 5},
    "hl-gauss": {"atoms": 9, "hl_gauss": 0.75, "atom_spacing": "sinh", "double_q": True},
    "munchausen": {"munchausen": 0.9},
    "weight decay": {"weight_decay": 0.5},
    "horizons": {
        "n_step_schedule": "linear(9, 1, 200)",
        "discount_schedule": "linear(0.5, 1, 250)",
    },
    "resets": {"reset_interval": 70, "reset_count": 3},
    "resets of one's own": {
        "reset_interval": 100,
        "encoder": f"{ROOT}/tests/user_networks.py:Flat",
        "update_rule": "torch.optim:Adagrad",
    },
    "acting with the average": {"act_with_average": True, "epsilon_decay": 10},
    "acting in turns": {
        "act_with_average": True,
        "latest_share": 0.5,
        "average_steps": 48,
        "epsilon_decay": 10,
    },
    "action input": {"action_input": True},
    "stacked": {"phi_length": 3},
    "schedules": {
        "epsilon_schedule": "exponential(1, 0.1, 50)",
        "learning_rate_schedule": "piecewise(0: 0.01, 200: 0.001)",
        "importance_schedule": "linear(0.4, 1, 300)",
        "replay": "prioritised",
    },
    "trained by episodes": {"update_episodes": 2, "updates_per_training": 5},
    "own loss": {"loss": MUNCHAUSEN, "loss_arg": ["alpha=0.5"]},
    "own module": {"network_module": MODULE, "network_arg": ["units=6"]},
}


EVERY_PART = {
    **SWITCHES["horizons"] | SWITCHES["resets"] | SWITCHES["acting in turns"],
    **{"munchausen": 0.5, "weight_decay": 0.1, "double_q": True, "noisy": 0.1},
    **{"random_shift": 1, "random_intensity": 0.05, "subtract_background": True},
}


def score(capsys, run, *more):
    assert main(["eval", str(run), "--episodes=2", "--json", "--quiet", *more]) == 0
    return json.loads(capsys.readouterr().out)


def check_resumes_exactly(settings):
    whole = train_in_process(**settings)
    halted = train_in_process(**settings | {"epochs": 1})
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)
    return whole


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_changes_the_run_resumes_exactly_and_can_be_scored(switch, device, capsys):
    run = check_resumes_exactly(TAXI | SWITCHES[switch] | {"device": device})
    plain = train_in_process(**TAXI, device=device)
    assert outcome(run)["network_file_2.pkl"] != outcome(plain)["network_file_2.pkl"]
    assert len(score(capsys, run.path)["scores"]) == 2


@pytest.mark.parametrize(
    "switch", ["soft target", "rainbow", "tightening blend", "schedules", "own loss", "own module"]
)
def test_queued_updates_on_pictures_resume_exactly(switch, device):
    check_resumes_exactly(PICTURES | SWITCHES[switch] | {"updates": "queued", "device": device})


@pytest.mark.parametrize("updates", ["direct", "queued"])
@pytest.mark.parametrize("head", ["quantiles", "hl-gauss", "rainbow"])
def test_every_part_combines_with_every_head(head, updates, device):
    check_resumes_exactly(
        PICTURES | SWITCHES[head] | EVERY_PART | {"updates": updates, "device": device}
    )


def test_the_latest_weights_play_their_share_and_the_average_the_rest(monkeypatch):
    turns = {0: set(), 1: set()}

    def make_the_latest_go_left_and_the_average_right(agent, calls, records):
        networks = agent.learner.network, agent.learner.ema_network
        for network, bias in zip(networks, np.eye(2, dtype="f4"), strict=True):
            weight = 0 * network.get_weights()["output.weight"]
            network.set_weights({"output.weight": weight, "output.bias": bias})
        if not (records.starts[0] or records.terminal[0]):
            # The step that the action followed has been counted since it was chosen.
            turns[records.actions[0]].add((agent.progress.step - 1) % 20)

    monkeypatch.setattr(QAgent, "train", make_the_latest_go_left_and_the_average_right)
    train_in_process(
        **SMALL | {"env": "CartPole-v1", "num_envs": 1, "atoms": 0, "dueling": False},
        **{"epsilon_schedule": "0", "average_steps": 20, "latest_share": 0.75},
    )
    assert turns == {0: {*range(15)}, 1: {*range(15, 20)}}


@pytest.mark.parametrize("preset", ["der", "drq"])
def test_the_baselines_presets_resume_exactly(preset):
    check_resumes_exactly(TINY_ATARI | {"preset": preset, "test_episodes": 1})


@pytest.mark.parametrize("network", ["just_ram", "ram_dropout", "big_mixed_ram"])
def test_a_ram_network_gets_ram_resumes_exactly_and_can_be_scored(network, capsys):
    run = check_resumes_exactly(TINY_ATARI | {"network_type": network, "test_length": 0})
    assert score(capsys, run.path)["frames"] >= 200


def test_a_users_loss_runs_in_the_agents_process_and_its_metrics_are_logged():
    settings = TAXI | {"loss": MUNCHAUSEN, "loss_arg": "floor=-0.001", "run_dir": "run"}
    assert run_glueq("train", *flags(**settings)).returncode == 0
    bonuses = glueq.Run(Path("run")).metric("bonus").values
    assert bonuses and all(-0.001 <= value < 0 for value in bonuses)
    assert "floor=-0.001" in Path("run/config.toml").read_text()
    assert Path("run/code/loss/munchausen.py").exists()


def test_a_users_module_is_refused_until_it_is_supplied(capsys):
    run = train_in_process(**TAXI | SWITCHES["own module"])
    file = run.path / "network_best.pkl"
    assert main(["eval", str(file)]) == 2
    assert "pass --network-module user_networks.py:Wide" in capsys.readouterr().err
    assert score(capsys, file, f"--network-module={MODULE}") == score(capsys, run.path)
    network = glueq.load_network(file, network_module=MODULE)
    assert network.q_values(np.arange(3)).shape == (3, 6)


def test_a_plain_flag_turns_the_presets_schedule_off():
    settings = PICTURES | {"preset": "fast", "epochs": 1}
    scheduled, plain = (
        train_in_process(**settings),
        train_in_process(**settings, learning_rate=0.01),
    )
    assert set(scheduled.metric("learning_rate").values) == {1e-3}
    assert plain.settings["learning_rate"] == 0.01


def test_a_users_agent_gets_its_arguments():
    Path("mine.py").write_text(
        "class Stubborn:\n"
        "    def __init__(self, action=1): self.action = action\n"
        "    def start(self, observation): return self.action\n"
        "    def step(self, reward, observation): return self.action\n"
    )
    settings = {"env": "glueq/GridWorld-2x2-v0", "agent": "mine.py:Stubborn", "epochs": 1}
    run = train_in_process(
        **settings, agent_arg={"action": 0}, steps_per_epoch=9, frame_cap=3, test_length=0
    )
    assert {row["length"] for row in read_csv(run.path / "learning.csv")} == {"3"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch, online, target: online(batch.states), "three things"),
        (lambda batch, online, target: (online(batch.states), 0, {}), r"losses of shape \(8,\)"),
        (lambda batch, online, target: (batch.rewards, batch.rewards, {}), "do not depend on"),
        (lambda batch: 0, "--loss-arg do not fit"),
    ],
)
def test_a_faulty_loss_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        train_in_process(**TAXI, loss=function)


@pytest.mark.parametrize(
    "pair",
    [
        {"target_tau": 0.1, "freeze_interval": 10},
        {"freeze_episodes": 2, "target_tau": 0.1},
        {"double_q": True, "freeze_interval": -1},
        {"action_input": True, "dueling": True},
        {"loss": MUNCHAUSEN, "tightening": "blend"},
        {"tightening": "blend", "atoms": 5},
        {"tightening": "blend", "munchausen": 0.9},
        {"tightening": "blend", "n_step": "linear(3, 2, 9)"},
        {"quantiles": 4, "atoms": 5},
        {"hl_gauss": 0.75, "atoms": 0},
        {"loss": MUNCHAUSEN, "munchausen": 0.9},
        {"reset_count": 2, "reset_interval": 0},
        {"latest_share": 0.5, "act_with_average": False},
        {"network_module": MODULE, "noisy": 0.5},
        {"tightening_late": True, "tightening": "off"},
        {"value_min": 2, "value_max": 1},
        {"agent_arg": "a=1", "agent": "dqn"},
    ],
    ids=" and ".join,
)
def test_settings_that_cannot_combine_are_both_named(pair):
    with pytest.raises(ValueError) as refusal:
        train_in_process(env="CartPole-v1", **pair)
    assert all(f"--{name.replace('_', '-')}" in str(refusal.value) for name in pair)
    assert not Path("results").exists()
