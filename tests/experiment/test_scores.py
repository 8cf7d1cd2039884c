import json

import numpy as np
import pytest

import glueq
from glueq.cli import main
from glueq.experiment.evaluation import EvaluationPhase, human_normalised, standard_error
from glueq.glue.machine import Glue
from glueq.storage.network_file import read_network, write_network

from peers import Counter, Enumerator, initialised
from support import ROOT, TINY_ATARI, train_in_process

REFERENCE_NETWORK = ROOT / "src/glueq/trained/pong.pkl"


def played(**budget):
    """Copy 7's games take 10 steps, and copy 96's take 99."""
    trial = EvaluationPhase(
        initialised(Glue(Enumerator(), Counter()), 97), [96, 7], 10_000, **budget
    )
    while trial.vector_step():
        pass
    return [game.steps for game in trial.episodes]


def test_the_first_games_started_count_not_the_first_finished():
    assert played(episode_budget=4) == [99, 10, 10, 10]
    assert played(episode_budget=1) == [99]


def test_after_the_test_length_no_game_starts_and_those_begun_finish():
    assert played(step_budget=1) == [99, 10]
    assert played(step_budget=30) == [99, 10, 10]


def test_summaries():
    assert standard_error([1, 3]) == 1
    assert standard_error([1]) is None
    assert human_normalised("pong", 14.6) == 1
    assert human_normalised("pong", -20.7) == 0
    assert human_normalised("tetris", 5) is None


def evaluate(capsys, *arguments):
    assert main(["eval", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_reference_network_beats_pong_and_needs_only_its_file(capsys):
    result = evaluate(capsys, REFERENCE_NETWORK, "--episodes", 2)
    assert result["mean"] == sum(result["scores"]) / 2 > 10
    assert result["human_normalised"] == pytest.approx((result["mean"] + 20.7) / 35.3)
    assert (result["protocol"], result["test_epsilon"], result["capped_episodes"]) == (
        "fast",
        0.001,
        0,
    )
    assert result["frames"] == pytest.approx(4 * sum(result["lengths"]), abs=2 * 30)
    short = evaluate(capsys, REFERENCE_NETWORK, "--episodes", 1, "--test-frame-cap", 40)
    assert (short["capped_episodes"], short["human_normalised"]) == (1, None)


@pytest.mark.parametrize(
    ("protocol", "epsilon", "skip"),
    [("nature", 0.05, 4), ("machado", 0.01, 5), ("dopamine", 0.001, 4)],
)
def test_a_network_plays_under_any_protocol(capsys, protocol, epsilon, skip):
    result = evaluate(
        capsys, REFERENCE_NETWORK, "--episodes=1", "--protocol", protocol, "--test-frame-cap=400"
    )
    assert (result["test_epsilon"], result["capped_episodes"]) == (epsilon, 1)
    assert result["lengths"][0] == pytest.approx(400 / skip, abs=8 * (protocol == "nature"))
    assert result["protocol"] == "custom"  # since the cap is not the paper's


def test_a_network_from_a_gpu_run_with_a_huge_replay_plays_anywhere(capsys, device):
    run = train_in_process(**TINY_ATARI | {"epochs": 1}, preset="nips", phi_length=2, device=device)
    network = read_network(run.path)
    network.settings |= {"device": "cuda:7", "precision": "bf16", "max_history": 10**12}
    write_network(run.path.parent / "alone.pkl", network)
    assert evaluate(capsys, run.path.parent / "alone.pkl", "--episodes=2")["episodes"] == 2
    assert glueq.load_policy(run.path.parent / "alone.pkl").act(
        np.zeros((210, 160, 3), "u1")
    ) in range(6)


@pytest.mark.parametrize(("game", "least"), [("breakout", 10), ("qbert", 400)])
def test_the_other_shipped_networks_play_their_games_far_better_than_chance(game, least, capsys):
    result = evaluate(capsys, game, "--episodes", 2, "--test-frame-cap", 3000)
    assert result["environment"] == game and result["mean"] > least
