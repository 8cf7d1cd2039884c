import json

import numpy as np
import pytest

import glueq
from glueq.analysis.dashboard import Moment, Valuation, returns_that_followed
from glueq.analysis.plots.network import Grid
from glueq.analysis.plots.returns import plot_episode, plot_returns
from glueq.cli import main
from glueq.common.errors import BadInputError
from glueq.environment.grid_layout import layout_of
from glueq.storage.network_file import read_network

from support import TINY, train_in_process


def game(rewards, ending="terminal", deaths=(), q_value=8.0):
    """With one Q-value a step, as a critic gives."""
    moments = [
        Moment(step, sum(rewards[:step]), reward, step in deaths, None, np.array([q_value]), 0)
        for step, reward in enumerate([0, *rewards])
    ]
    return [*moments[:-1], moments[-1]._replace(ending=ending, q_values=None)]


@pytest.mark.parametrize(
    ("clips", "life_is_episode", "returns"),
    [(False, False, [5, 2, 4]), (True, False, [1.25, 0.5, 1]), (False, True, [4, 0, 4])],
)
def test_returns_are_in_the_units_that_the_agent_learnt(clips, life_is_episode, returns):
    valuation = Valuation(0.5, clips, life_is_episode)
    assert returns_that_followed(game([4, 0, 4], deaths=[2]), valuation).tolist() == returns


def test_a_cut_off_is_not_the_end_of_the_rewards():
    valuation = Valuation(0.5, False, False)
    returns = returns_that_followed(game([4] * 5, "truncated"), valuation)
    np.testing.assert_equal(returns, [8, 8, 8, np.nan, np.nan])
    with pytest.raises(BadInputError, match="truncated too soon"):
        plot_returns("", [game([4] * 2, "truncated")], valuation)


def test_a_critics_single_value_is_drawn():
    played, valuation = game([4, 0, 4], deaths=[2]), Valuation(0.5, False, False)
    figure = plot_episode("Pendulum", played, valuation)
    assert [line.get_ydata().tolist() for line in figure.axes[0].lines] == [[8] * 3, [5, 2, 4]]
    figure = plot_returns("Pendulum", [played], valuation)
    assert "+4.33 on average" in figure.axes[0].get_title("left")


def test_the_plots_of_play_show_evals_games(catch_run, figures, capsys):
    main(["eval", str(catch_run), "--episodes=5", "--test-envs=1", "--seed=3", "--json"])
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert main(["plot", str(catch_run), "--kind=episode", "--seed=3"]) == 0
    followed = figures[0].axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(followed, scores[0] * 0.99 ** np.arange(6, -1, -1))

    assert main(["plot", str(catch_run), "--kind=returns", "--episodes=5", "--seed=3"]) == 0
    returns = figures[1].axes[0].lines[0].get_xdata()
    assert (len(returns), (returns == 1).sum()) == (35, scores.count(1))


@pytest.mark.parametrize(("resets", "discount"), [({}, 0.7), ({"reset_interval": 150}, 0.55)])
def test_returns_have_the_discount_of_the_networks_own_step(figures, resets, discount):
    settings = {"env": "glueq/Catch-v0", "epochs": 1, "steps_per_epoch": 200}
    run = train_in_process(**TINY | settings | resets, discount_schedule="linear(0.5, 0.9, 400)")
    assert run.path.name.endswith("_0p5")
    assert main(["plot", str(run.path), "--kind=episode"]) == 0
    followed = figures[0].axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(abs(followed), discount ** np.arange(6, -1, -1))


def test_the_bundled_network_keeps_its_discount_whatever_the_presets_is(figures):
    assert main(["plot", "pong", "--kind=episode", "--test-frame-cap=1200"]) == 0
    assert "γ = 0.99" in figures[0].axes[0].get_ylabel()


def test_the_filters_are_the_first_layers_weights(catch_run, figures):
    assert main(["plot", str(catch_run), "--kind=filters", "--epoch=1"]) == 0
    weights = read_network(catch_run / "network_file_1.pkl").weights["branch1_conv1.weight"]
    mosaic = figures[0].axes[0].images[0].get_array()
    np.testing.assert_array_equal(mosaic[-4:-1, 8:11], weights[2, -1])


def test_the_heat_map_of_a_saved_epoch(figures, catch_run, capsys):
    run = train_in_process(**TINY, env="glueq/GridWorld-4x4-v0", env_arg="rows=S.H/W.G")
    assert main(["plot", str(run.path), "--kind=heat-map", "--epoch=1"]) == 0
    best = glueq.load_network(run.path / "network_file_1.pkl").q_values(np.arange(6)).max(axis=1)
    expected = [[best[0], best[2], np.nan], [np.nan, best[3], np.nan]]
    shown = figures[0].axes[0].images[0].get_array().filled(np.nan)
    np.testing.assert_allclose(shown, expected, rtol=1e-4, atol=1e-5)

    assert main(["plot", str(catch_run), "--kind=heat-map"]) == 2
    assert "grid worlds or mazes, but the network plays glueq/Catch-v0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("actions", "path"),
    [
        ([2, 1, 0, 0], [(0, 0), (1, 0), (1, 1)]),
        ([1, 0, 0, 0], [(0, 0), (0, 1)]),
        ([2, 0, 0, 0], [(0, 0), (1, 0), (0, 0)]),
    ],
    ids=["goal", "hole", "loop"],
)
def test_the_greedy_path(actions, path):
    table = np.eye(4)[actions]
    grid = Grid(layout_of("glueq/GridWorld-2x2-v0"), lambda batch: table[batch[:, -1]], 1, 1)
    assert grid.greedy_path() == path
