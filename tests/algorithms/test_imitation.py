"""Behaviour cloning and policy similarity embeddings."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from levelfleet import load_replays, run_serial
from levelfleet.algorithms.parts.demonstrations import Demonstrations
from levelfleet.algorithms.parts.pse.level_pairs import level_pairs
from levelfleet.algorithms.parts.pse.part import contrastive_loss, policy_distances
from levelfleet.algorithms.parts.pse.spec import PSESpec
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import TaskError
from levelfleet.envs.replays import Replays, Trajectory, dump_replay
from levelfleet.policies.playing import play
from levelfleet.spec.envs import resolve_env
from tests.cluster.helpers import metrics
from tests.helpers import make_network, make_task, one_torch_thread, seeded  # noqa: F401
from tests.toys import Training

JOB = "j0123456789"
MAZE = {"id": "procgen/maze", "levels": "0-3"}
SMALL = {"env": MAZE, "network": {"name": "mlp", "pool": 2, "center": True, "activation": "relu"}}
PPO = {"envs": 4, "rollout": 8, "epochs": 4, "minibatches": 2, "learning_rate": 2e-3}
actions = st.lists(st.integers(0, 2), min_size=1, max_size=7).map(np.array)


def fixed_point(ours, theirs, gamma):
    n, m = len(ours), len(theirs)
    d = np.zeros((n, m))
    for _ in range(200):
        ahead = [[d[min(i + 1, n - 1), min(j + 1, m - 1)] for j in range(m)] for i in range(n)]
        d = np.not_equal.outer(ours, theirs) + gamma * np.array(ahead)
    return d


def naive_loss(ours, theirs, d, beta, temperature):
    total = 0.0
    for i, x in enumerate(ours):
        s = np.exp([x @ y / np.linalg.norm(x) / np.linalg.norm(y) / temperature for y in theirs])
        alike, p = np.exp(-d[i] / beta), d[i].argmin()
        others = sum((1 - alike[j]) * s[j] for j in range(len(theirs)) if j != p)
        total -= np.log(alike[p] * s[p] / (alike[p] * s[p] + others))
    return total / len(ours)


@seeded
@given(actions, actions, st.sampled_from([0, 0.5, 0.9]))
def test_the_metric_is_the_fixed_point_of_its_definition(ours, theirs, gamma):
    expected = fixed_point(ours, theirs, gamma)
    np.testing.assert_allclose(policy_distances(ours, theirs, gamma), expected, atol=1e-6)


def test_the_loss_equals_its_formula_and_survives_a_vanishing_similarity():
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(5, 3)), rng.normal(size=(4, 3)), rng.random((5, 4))
    ours, theirs, d = map(torch.tensor, arrays)
    assert contrastive_loss(ours, theirs, d, 0.3, 0.5) == pytest.approx(
        naive_loss(*arrays, 0.3, 0.5)
    )
    assert contrastive_loss(ours.float(), theirs.float(), 1000 * d.float(), 0.1, 0.5).isfinite()


def numbered(level, choices):
    """Each frame's pixels say which step of which level it is."""
    frames = np.ones((len(choices), 64, 64, 3), np.uint8)
    frames *= (100 * level + np.arange(len(choices), dtype=np.uint8))[:, None, None, None]
    return Trajectory(level, 0, level, True, frames, choices, choices, np.zeros(len(choices)))


@pytest.mark.parametrize("anchors", [50, 6], ids=["time order", "matching subsamples"])
def test_each_embedding_meets_its_own_distances_from_the_whole_episodes(anchors):
    """Fails if steps are shuffled before the metric, or if only its rows are subsampled."""
    rng = np.random.default_rng(0)
    pair = [numbered(level, rng.integers(3, size=size)) for level, size in ((1, 20), (2, 15))]
    pse = {"random": True, "anchors": anchors, "weight": 1, "pairs": 1}
    (part,) = Training(MAZE, {"pse": pse}, {"name": "mlp", "hidden": 2}).agent.parts
    part.draw_pair = lambda rng: pair
    part.begin_update(None, 0, rng)
    (term,) = part.terms(rng)
    shown = term.source.frames.gather(term.source.stacks[term.observations[0]])[:, 0, 0, 0, 0]
    rows, columns = shown[shown < 200] - 100, shown[shown >= 200] - 200
    assert (len(rows), len(columns)) == (min(anchors, 20), min(anchors, 15))

    features = rng.normal(size=(len(shown), 4)).astype(np.float32)
    ours, theirs = features[: len(rows)], features[len(rows) :]
    d = policy_distances(pair[0].choices, pair[1].choices, 0.9)[np.ix_(rows, columns)]
    expected = (naive_loss(ours, theirs, d, 1, 0.5) + naive_loss(theirs, ours, d.T, 1, 0.5)) / 2
    assert term.loss(None, torch.tensor(features)[None])[0] == pytest.approx(expected, rel=1e-3)


def test_demonstrations_are_stacked_as_the_actors_stack_frames():
    shown = Demonstrations([numbered(1, np.zeros(3, int)), numbered(2, np.zeros(2, int))], 3)
    assert shown.frames.gather(shown.stacks)[:, :, 0, 0, 0].tolist() == [
        [0, 0, 100], [0, 100, 101], [100, 101, 102], [0, 0, 200], [0, 200, 201],
    ]  # fmt: skip


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    def tested(algorithm, **fields):
        evaluation = {"greedy": True, "suites": {"train": {"max_episode_steps": 60}}}
        return SMALL | {"algorithm": algorithm, "steps": 800, "evaluation": evaluation} | fields

    cloning = {
        "name": "bc",
        "replays": "$replays",
        "batch": 32,
        "rollout": 2,
        "learning_rate": 2e-3,
    }
    jobs = {
        "experts": {"kind": "experts", "env": MAZE, "algorithm": {"refine_steps": 0}},
        "replays": {"kind": "replays", "env": MAZE, "policy": "$experts"},
        "bc": tested(cloning, steps=20_000),
        "plain": tested(PPO, steps=3000),
        "tuned": tested(PPO | {"learning_rate": 1e-6}, init_from="$bc", steps=32),
        "guided": tested(
            PPO | {"bc": {"replays": "$replays", "batch": 32, "weight": 9}}, steps=3000
        ),
        "stored": tested(PPO | {"name": "ppo_pse", "pse": {"replays": "$replays", "weight": 3}}),
        "ignored": tested(PPO | {"name": "ppo_pse", "pse": {"replays": "$replays", "weight": 0}}),
        "fresh": tested(PPO | {"pse": {"experts": "$experts", "max_steps": 60}}, steps=32),
        "random": tested(PPO | {"pse": {"random": True, "max_steps": 9}}, steps=32),
    }
    status = run_serial({"jobs": jobs}, tmp_path_factory.mktemp("study"))
    assert status.state == "succeeded", status.error
    return {job.name: job for job in status.jobs}


@pytest.mark.slow
def test_cloning_solves_the_experts_levels_alone_as_a_start_and_as_a_loss(study):
    solved = {name: job.scores[0].completed for name, job in study.items() if job.kind == "train"}
    assert solved["bc"] == solved["tuned"] == solved["guided"] == 1 > solved["plain"]


@pytest.mark.slow
def test_pse_lowers_its_loss_only_when_it_has_weight(study):
    """Both jobs draw the same pairs, so without an effect their losses would be equal."""
    stored, ignored = (
        [row["pse_loss"] for row in metrics(study[n])] for n in ("stored", "ignored")
    )
    assert np.mean(ignored) - np.mean(stored) > 0.01
    assert np.mean(np.less(stored, ignored)) > 0.7
    assert all(metrics(study[name])[0]["pse_loss"] > 0 for name in ("fresh", "random"))


@pytest.mark.slow
def test_fresh_rollouts_come_from_the_trained_experts(study):
    """Fails if the acting expert keeps its initial weights."""
    spec = PSESpec(experts=study["experts"].id, epsilon=0)
    folder, routes = Path(study["fresh"].folder), load_replays(study["replays"].folder)
    setup = Mock(job=Mock(env=resolve_env(MAZE)), read_file=lambda p: (folder / p).read_bytes())
    draw = level_pairs(spec, setup)
    for seed in range(3):
        one, other = draw(np.random.default_rng(seed))
        assert one.level != other.level and one.completed
        assert one.actions.tolist() == routes[one.level].actions.tolist()


@pytest.mark.parametrize("solved", [(0, 2), (1,)])
def test_pse_leaves_out_unsolved_levels_and_names_them(solved):
    env, warnings = resolve_env(MAZE | {"max_episode_steps": 2}), []
    episodes = play(None, env, [Start(n, 0) for n in range(4)], PlaySettings(), record=True)
    episodes = [(e._replace(completed=e.level in solved), replay) for e, replay in episodes]
    part = dump_replay({"frame_shape": (64, 64, 3), "frame_dtype": "uint8"}, episodes)
    setup = Mock(replays={JOB: Replays([part])}, warn=warnings.append)
    draw = level_pairs(PSESpec(replays=JOB), setup)
    if len(solved) < 2:
        with pytest.raises(TaskError, match="two solved levels, but its source has 1"):
            draw(np.random.default_rng(0))
    else:
        assert {t.level for n in range(9) for t in draw(np.random.default_rng(n))} == {0, 2}
        assert warnings == ["pse leaves out the levels that no replay completes: 1,3"]
