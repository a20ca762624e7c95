"""Scores and intervals, against rliable, hand-worked values and simulations."""

import numpy as np
import pytest
from rliable import library, metrics
from scipy import stats

from levelfleet.jobs.compare import statistics
from levelfleet.jobs.evaluate.summaries import scores_of
from levelfleet.spec.envs import resolve_env

RNG = np.random.default_rng(0)
OURS, THEIRS = RNG.normal(0.7, 0.4, (5, 7)).round(1), RNG.normal(0.5, 0.4, (4, 7)).round(1)
MAZE = resolve_env("procgen/maze")


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (statistics.interquartile_mean, metrics.aggregate_iqm),
        (statistics.mean, metrics.aggregate_mean),
        (statistics.optimality_gap, metrics.aggregate_optimality_gap),
    ],
)
def test_aggregates_and_their_intervals_equal_rliables(ours, reference):
    np.random.seed(0)  # rliable draws from the global generator
    points, intervals = library.get_interval_estimates(
        {"": OURS}, lambda scores: np.array([reference(scores)]), reps=2000
    )
    found = statistics.estimate(ours, OURS, design=None)
    assert found.value == pytest.approx(points[""][0])
    assert [found.low, found.high] == pytest.approx(intervals[""][:, 0], abs=0.015)


@pytest.mark.slow
def test_the_probability_of_improvement_equals_rliables():
    np.random.seed(0)
    points, intervals = library.get_interval_estimates(
        {"": (OURS, THEIRS)}, metrics.probability_of_improvement, reps=400
    )
    found = statistics.estimate(statistics.probability_of_improvement, OURS, THEIRS, design=None)
    assert found.value == pytest.approx(points[""])
    assert [found.low, found.high] == pytest.approx(intervals[""][:, 0], abs=0.035)


NOISES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "long tail above": lambda rng, shape: rng.exponential(size=shape) - 1,
    "long tail below": lambda rng, shape: 1 - rng.exponential(size=shape),
}


def without_level_error(games, shares_policies=False):
    return statistics.Design(np.zeros(games), np.full(games, 99), shares_policies)


def coverage(statistic, truth, draw, design, trials=200):
    found = (
        statistics.estimate(statistic, *draw(), design=design, repetitions=300)
        for _ in range(trials)
    )
    return np.mean([each.low is None or each.low <= truth <= each.high for each in found])


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("seeds", [2, 3, 5, 10, 30])
def test_the_interval_of_a_mean_holds_the_truth_and_is_not_idly_wide(noise, seeds):
    scores = NOISES[noise](np.random.default_rng(0), (seeds, 5000))
    variances = scores.var(axis=0, ddof=1) / seeds
    reach = statistics._critical_value(variances[None], np.array([[seeds - 1]])) * variances**0.5
    assert 0.92 < np.mean(abs(scores.mean(axis=0)) < reach) < 0.99


def test_on_one_game_the_interval_is_students_widened_for_skew():
    scores = np.array([[3.0], [4.0], [8.0]])
    found = statistics.estimate(statistics.mean, scores, design=without_level_error(1))
    low, high = stats.ttest_1samp(scores[:, 0], 0).confidence_interval()
    assert found.high - found.low == pytest.approx((high - low) * 5 / 3, rel=0.02)
    assert (found.low + found.high) / 2 == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("games", [1, 4, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["mean", "interquartile_mean", "optimality_gap"])
def test_three_seeds_give_aggregates_an_interval_that_holds_the_truth(name, games, noise):
    rng, statistic = np.random.default_rng(0), getattr(statistics, name)

    def draw(seeds=3):
        means, deviations = np.linspace(0.8, 0.2, games), np.geomspace(0.3, 0.05, games)
        return [means + deviations * NOISES[noise](rng, (seeds, games))]

    truth = statistic(*draw(20_000))
    assert coverage(statistic, truth, draw, without_level_error(games)) >= 0.92
    if name == "mean" and games == 1:
        assert coverage(statistic, truth, draw, None) < 0.82


@pytest.mark.parametrize("lead", [0, 1, 3])
def test_three_seeds_give_the_chance_to_beat_an_interval_that_holds_the_truth(lead):
    rng, truth = np.random.default_rng(0), stats.laplace.cdf(lead)

    def draw():
        return rng.exponential(size=(3, 1)) + lead, rng.exponential(size=(3, 1))

    chance = statistics.probability_of_improvement
    assert coverage(chance, truth, draw, without_level_error(1)) >= 0.95


def test_three_wins_of_three_are_no_certainty():
    ours, design = np.array([[9.0], [9.1], [9.2]]), without_level_error(1)
    chance = statistics.probability_of_improvement
    found = statistics.estimate(chance, ours, ours - 8, design=design, repetitions=300)
    wilson = stats.binomtest(3, 3).proportion_ci(method="wilson")
    assert (found.value, found.low, found.high) == pytest.approx((1, *wilson))


def test_the_errors_of_one_policy_on_several_games_do_not_average_out():
    rng = np.random.default_rng(0)

    def draw():
        return [rng.normal(size=(3, 1)) + 0.1 * rng.normal(size=(3, 8))]

    assert coverage(statistics.mean, 0, draw, without_level_error(8, shares_policies=True)) >= 0.95


def test_scores_are_normalised_by_the_published_scales():
    assert MAZE.normalised(7.5) == 0.5
    assert resolve_env({"id": "procgen/maze", "mode": "hard"}).normalised(7) == 0.5
    assert resolve_env("atari/breakout").normalised(30.5) == 1
    assert resolve_env({"id": "procgen/maze", "mode": "memory"}).normalised(7) is None


def rows(returns, held_out, suite="main"):
    fields = {"steps": 5, "suite": suite, "env": MAZE.id, "held_out": held_out, "completed": True}
    return [fields | {"return": value, "discounted_return": value / 2} for value in returns]


def test_a_summary_splits_training_from_held_out_levels():
    train, held_out, both = scores_of(
        rows([10, 8], False) + rows(range(11), True), {"main": MAZE}, MAZE
    )
    assert (train.split, train.mean, train.gap, both.episodes) == ("train", 9, None, 13)
    assert (held_out.mean, held_out.median, held_out.p10, held_out.p90) == (5, 5, 1, 9)
    assert held_out.deviation == pytest.approx(11**0.5)
    assert (held_out.gap, held_out.normalised, held_out.discounted_mean) == (4, 0, 2.5)


def test_a_gap_is_to_the_training_levels_of_the_same_env():
    hard = resolve_env({"id": "procgen/maze", "mode": "hard"})
    episodes = rows([3], False, "a") + rows([9], False, "b") + rows([5], True, "c")
    assert scores_of(episodes, {"a": hard, "b": MAZE, "c": MAZE}, MAZE)[-1].gap == 4
