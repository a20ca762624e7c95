"""Samplers and phases."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from levelfleet import load_spec, run_serial
from levelfleet.core.levels import LevelSet
from levelfleet.core.unroll import ShardPosition
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.checkpoint import Checkpoint
from levelfleet.training.learner.plr import PLR, capped
from levelfleet.training.level_assignment import LevelAssignment
from levelfleet.training.task import Task
from tests.cluster.helpers import metrics, outcome_in
from tests.helpers import one_torch_thread, seeded, stock_procgen  # noqa: F401

SPEC = {
    "env": {"id": "procgen/maze", "levels": "0-11", "max_episode_steps": 3},
    "algorithm": {"envs": 4, "rollout": 8, "epochs": 1, "minibatches": 1},
    "network": {"name": "mlp", "hidden": 4, "pool": 8},
}


def actor_for(spec, position=None):
    actor = Actor(Task(load_spec(spec)), lambda: None)
    for shard in range(2):
        actor.open(shard, position or ShardPosition())
    return actor


def roll_out(actor, assignment, shard=0):
    actor.adopt(0, actor.task.new_network().weights() | assignment.arrays())
    return actor.roll_out([shard])[0]


def starts(unroll):
    """The level and first frame of each episode, in the order in which they began."""
    arrays = unroll.arrays
    places = np.argwhere(arrays["first"][:, :-1].T)
    return [
        (arrays["levels"][n, t], arrays["frames"][arrays["stacks"][n, t, -1]]) for t, n in places
    ]


def opening(game, level, mode="easy"):
    return stock_procgen(game, level, mode).observe()[1]["rgb"][0]


def test_the_levels_played_are_those_dealt():
    hands = np.array([[0] * 6, [9, 2, 2, 7, 11, 4]], np.int32)
    begun = starts(roll_out(actor_for(SPEC), LevelAssignment(0, hands), shard=1))
    assert [level for level, _ in begun][:6] == hands[1].tolist()
    assert all(np.array_equal(frame, opening("maze", level)) for level, frame in begun)


def test_round_robin_gives_each_level_its_turn():
    actor = actor_for(SPEC | {"sampler": "round_robin"})
    for shard in range(2):
        levels = [
            level
            for _ in range(5)
            for level, _ in starts(roll_out(actor, LevelAssignment(), shard))
        ]
        assert levels == [(6 * shard + turn) % 12 for turn in range(len(levels))]


def test_phases_change_levels_between_episodes_and_games_at_once():
    phases = [
        {"at": 1, "env": {"levels": [77]}},
        {"at": 2, "env": {"id": "procgen/heist", "mode": "hard"}},
    ]
    actor = actor_for(SPEC | {"phases": phases})
    first, second, third = (roll_out(actor, LevelAssignment(phase)) for phase in range(3))
    assert second.arrays["levels"][:, 0].tolist() == first.arrays["levels"][:, -1].tolist()
    assert {level for level, _ in starts(second)} == {77}
    assert third.arrays["first"][:, 0].all()
    assert np.array_equal(starts(third)[0][1], opening("heist", 77, "hard"))
    elsewhere = roll_out(
        actor_for(SPEC | {"phases": phases}, second.next_position), LevelAssignment(2)
    )
    assert np.array_equal(elsewhere.arrays["frames"], third.arrays["frames"])


def observe(replay, envs, levels, first, errors):
    replay.observe(*map(np.array, (envs, levels)), np.array(first, bool), np.array(errors, float))


def test_an_episode_is_scored_once_when_it_ends_and_equal_levels_merge_by_steps():
    replay = PLR(LevelSet.parse([5, 6, 9]), envs=2)
    observe(
        replay, [0, 1], [[5, 6, 6], [6, 6, 6]], [[1, 1, 0, 0], [1, 0, 0, 0]], [[4, 1, 2], [3] * 3]
    )
    np.testing.assert_array_equal(replay.scores, [4, np.nan, np.nan])
    observe(
        replay, [1, 0], [[6, 5, 5], [6, 9, 9]], [[0, 1, 0, 1], [0, 1, 0, 0]], [[7, 1, 2], [2] * 3]
    )
    np.testing.assert_allclose(replay.scores, [1.5, (1 + 2 + 2 + 9 + 7) / 7, np.nan])


def scored(scores):
    replay = PLR(LevelSet.parse(range(len(scores))), envs=1)
    for level, score in enumerate(scores):
        observe(replay, [0], [[level]], [[1, 1]], [[score]])
    return replay


def test_probabilities_follow_the_papers_formula():
    by_rank, by_age = np.array([1 / 9, 1, 1 / 4]), np.array([2, 1, 0])
    expected = 0.7 * by_rank / by_rank.sum() + 0.3 * by_age / 3
    np.testing.assert_allclose(scored([0.1, 0.9, 0.5]).probabilities(0.5, 0.3, 1), expected)


def test_late_scores_do_not_crowd_the_actors_onto_one_level():
    replay, rng = scored(np.linspace(1, 0, 200)), np.random.default_rng(0)
    assert replay.probabilities(0.1, 0.1, 1)[0] > 0.89
    counts = Counter(replay.draw(5000, replay.probabilities(0.1, 0.1, 0.05), 1, rng).tolist())
    assert max(counts.values()) < 0.06 * 5000
    assert sum(counts[level] for level in range(25)) > 0.85 * 5000


@seeded
@given(st.lists(st.floats(1e-30, 1), min_size=1, max_size=30), st.floats(0.01, 1))
def test_capped_shares_add_up_and_keep_their_order(weights, cap):
    weights = np.sort(weights)
    shares = capped(weights / weights.sum(), cap)
    assert shares.sum() == pytest.approx(1)
    assert shares.max() <= max(cap, 1 / len(shares)) + 1e-9 and (np.diff(shares) >= -1e-12).all()


def test_every_level_is_dealt_before_any_is_replayed():
    replay = PLR(LevelSet.parse("0-9"), envs=1)
    observe(replay, [0], [[3, 4]], [[1, 1, 0]], [[1, 1]])
    drawn = replay.draw(12, replay.probabilities(0.1, 0.1, 1), 1, np.random.default_rng(0))
    assert sorted(drawn[:8]) == [0, 1, 2, 5, 6, 7, 8, 9] and drawn[8:].tolist() == [4, 3, 3, 3]


@pytest.mark.parametrize("sampler", ["plr", "round_robin"])
def test_a_curriculum_goes_on_from_its_checkpoint_bit_for_bit(tmp_path, sampler):
    from levelfleet.client.serial import SerialRunner
    from levelfleet.store.home import Home

    phases = [{"at": 64, "env": {"levels": "0-19"}}, {"at": 192, "env": {"mode": "hard"}}]
    spec = SPEC | {"sampler": sampler, "phases": phases}
    whole = run_serial(spec | {"steps": 256}, tmp_path / "whole")
    with SerialRunner.open(Home(tmp_path / "parts")) as runner:
        job = runner.submit(spec | {"steps": 64})
        for steps in (160, 256):
            runner.run(job, lambda status: None)
            runner.resume(job, {"steps": steps})
        parts = runner.run(job, lambda status: None)
    assert outcome_in(parts.folder) == outcome_in(whole.folder)
    assert [row["phase"] for row in metrics(whole)] == [0, 0, 1, 1, 1, 1, 2, 2]
    if sampler == "plr":
        counts = [row["levels_scored"] for row in metrics(whole)]
        assert counts[5] == 20 and counts[6] < 20  # scores carry over, but not into another mode
        newest = max((tmp_path / "whole").glob("jobs/*/checkpoints/*"))
        assert len(Checkpoint.loads(newest.read_bytes()).curriculum["scores"]) == 20
