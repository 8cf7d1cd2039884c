"""Against rliable's own results. An interval's ends differ from its by sampling error alone."""

import json

import numpy as np
import pytest
import scipy.stats

from glueq.analysis import statistics

from support import ROOT

RLIABLE = json.loads((ROOT / "tests" / "data" / "rliable.json").read_text())
X, Y = (list(np.array(RLIABLE["scores"][name]).T) for name in "xy")


def assert_agrees(estimate, expected, sampling_error):
    np.testing.assert_allclose(estimate.value, expected[0], rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(estimate[1:], expected[1:], atol=sampling_error, rtol=0)


@pytest.mark.parametrize(("name", "games"), [("x", X), ("y", Y)])
def test_the_aggregates_are_rliables(name, games):
    expected = RLIABLE["aggregates"][name]
    for aggregate, estimate in statistics.aggregates(games, list(expected)).items():
        assert_agrees(estimate, expected[aggregate], 0.01)


@pytest.mark.parametrize(("name", "step"), [("profile", 1 / 35), ("profile_of_game_means", 1 / 7)])
def test_the_profiles_are_rliables(name, step):
    profile = statistics.performance_profile(X, RLIABLE["thresholds"], name != "profile")
    assert_agrees(profile, RLIABLE[name], step * 1.001)  # a fraction moves by whole runs or games


def test_the_probability_of_improvement_is_rliables_with_ties_and_unequal_seeds():
    assert_agrees(statistics.probability_of_improvement(X, Y), RLIABLE["improvement"], 0.02)


def test_an_aggregate_curve_is_rliables():
    games = [np.stack([0.5 * seeds - 0.1, seeds, seeds**2]) for seeds in X]
    assert_agrees(statistics.aggregates(games, ["iqm"], 2000)["iqm"], RLIABLE["iqm_curve"], 0.03)


@pytest.mark.parametrize("count", range(1, 10))
def test_the_iqm_drops_a_quarter_rounded_down_from_each_end(count):
    scores = np.random.default_rng(count).random((count, 1))
    iqm = statistics.aggregates(list(scores), ["iqm"])["iqm"]
    assert iqm == (pytest.approx(scipy.stats.trim_mean(scores.ravel(), 0.25)), None, None)


def test_seeds_that_agree_leave_no_doubt_however_the_games_differ():
    games = [np.full(3, score) for score in (-0.1, 0.1, 0.3, 5)]
    assert statistics.aggregates(games, ["iqm"], 100)["iqm"] == pytest.approx([0.2] * 3)


def test_a_difference_has_welchs_interval():
    seeds, baseline = np.array([4.0, 5, 9]), np.array([1.0, 2, 3, 3])
    interval = scipy.stats.ttest_ind(seeds, baseline, equal_var=False).confidence_interval()
    assert statistics.difference_of_means(seeds, baseline) == pytest.approx((3.75, *interval))
    assert statistics.difference_of_means(np.ones(2), np.zeros(2)) == (1, 1, 1)
    assert statistics.difference_of_means(np.ones(1), baseline) == (-1.25, None, None)
