"""Scores and comparisons, against rliable and hand-worked values."""

from dataclasses import replace

import numpy as np
import pytest
from rliable import library, metrics

from levelfleet import BadInput, Comparison
from levelfleet.evaluation import statistics
from levelfleet.evaluation.baselines import normalised
from levelfleet.evaluation.comparison import compare
from levelfleet.evaluation.results import Summary
from levelfleet.evaluation.summaries import scores_of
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
    found = statistics.estimate(ours, OURS)
    assert found.value == pytest.approx(points[""][0])
    assert [found.low, found.high] == pytest.approx(intervals[""][:, 0], abs=0.015)


@pytest.mark.slow
def test_the_probability_of_improvement_equals_rliables():
    np.random.seed(0)
    points, intervals = library.get_interval_estimates(
        {"": (OURS, THEIRS)}, metrics.probability_of_improvement, reps=400
    )
    found = statistics.estimate(statistics.probability_of_improvement, OURS, THEIRS)
    assert found.value == pytest.approx(points[""])
    assert [found.low, found.high] == pytest.approx(intervals[""][:, 0], abs=0.035)


def test_scores_are_normalised_by_the_published_scales():
    assert normalised(MAZE, 7.5) == 0.5
    assert normalised(resolve_env({"id": "procgen/maze", "mode": "hard"}), 7) == 0.5
    assert normalised(resolve_env("atari/breakout"), 30.5) == 1
    assert normalised(resolve_env({"id": "procgen/maze", "mode": "memory"}), 7) is None


def rows(returns, held_out, suite="main"):
    fields = {"steps": 5, "suite": suite, "held_out": held_out, "completed": True}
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


def summary(method, seed, value, game="maze", held_out=True):
    env = resolve_env(f"procgen/{game}")
    scores = scores_of(rows([value], held_out), {"main": env}, env)
    return Summary(f"{method}{game}{seed}", method, seed, method, scores)


def test_a_comparison_has_intervals_over_seeds_and_none_for_one_seed():
    found = compare([summary("a", 0, 6), summary("a", 1, 8), summary("b", 0, 7)])
    a, b = found.methods
    assert (a.mean.low, a.mean.value, a.mean.high) == pytest.approx((0.2, 0.4, 0.6))
    assert (a.returns["procgen/maze"].value, a.improves_on["b"].value) == (7, 0.5)
    assert b.iqm.low is None and found.warnings == ["b has one seed, so it gets no interval"]
    assert Comparison.loads(found.dumps()) == found


def test_a_comparison_refuses_or_names_what_would_mislead():
    first, second = summary("a", 0, 6), summary("a", 1, 8)
    with pytest.raises(BadInput, match="same training seed"):
        compare([first, replace(first, job="again")])
    with pytest.raises(BadInput, match="1 on procgen/heist, 2 on procgen/maze"):
        compare([first, second, summary("a", 0, 5, "heist")])
    with pytest.raises(BadInput, match="no suite 'test'; it has main"):
        compare([first], "test")
    assert "differ in more than" in compare([first, replace(second, recipe="other")]).warnings[0]
    assert "no held-out levels" in compare([first, summary("a", 1, 8, held_out=False)]).warnings[0]
