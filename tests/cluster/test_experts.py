"""Experts by search, through the cluster."""

import json
from pathlib import Path

import numpy as np
import psutil
import pytest

from levelfleet import BadInput, load_policy, run_serial
from tests.cluster.helpers import TINY, log_of, metrics_in, once, weights
from tests.helpers import stock_procgen


def experts_of(game, levels, env=(), **fields):
    env = {"id": f"procgen/{game}", "levels": levels, **dict(env)}
    return {"kind": "experts", "env": env, "algorithm": {"refine_steps": 3000}} | fields


def impossible(levels, **fields):
    """No maze is solved in a step, unless its cheese is next door."""
    return experts_of("maze", levels, {"max_episode_steps": 1}, **fields)


def play(game, expert, batch=1, noise=0.0):
    """Slot 0's actions and return, and the share of slots that complete the level."""
    envs = [stock_procgen(game, expert.level) for _ in range(batch)]
    policy, rng = load_policy(expert.policy), np.random.default_rng(0)
    actions, score, outcomes = [], 0.0, {}
    while len(outcomes) < batch:
        chosen = policy.act(np.concatenate([e.observe()[1]["rgb"] for e in envs]), greedy=True)
        chosen = np.where(rng.random(batch) < noise, rng.integers(15, size=batch), chosen)
        for slot in sorted(set(range(batch)) - set(outcomes)):
            envs[slot].act(chosen[slot : slot + 1])
            reward, _, ended = envs[slot].observe()
            if slot == 0:
                actions.append(chosen[0])
                score += reward.item()
            if ended[0]:
                outcomes[slot] = envs[slot].get_info()[0]["prev_level_complete"]
    return actions, score, np.mean(list(outcomes.values()))


@pytest.mark.parametrize(("game", "levels"), [("heist", [1, 3]), ("starpilot", [3])])
def test_an_expert_plays_its_stored_route_in_stock_procgen(client, game, levels):
    result = client.submit(experts_of(game, levels)).wait()
    assert [expert.level for expert in result.experts] == levels
    for expert in result.experts:
        solution = json.loads(Path(expert.solution).read_text())
        assert (expert.solved, expert.reason, solution["completed"]) == (True, None, True)
        assert play(game, expert, batch=3) == (solution["actions"], solution["return"], 1)
        assert expert.greedy_return == expert.best_return == solution["return"]
        assert expert.steps == solution["steps"] > 0
        assert 0 < solution["cpu_seconds"] <= expert.cpu_seconds
        assert load_policy(expert.policy).network.frame_stack == 4


def test_every_level_has_a_slice_before_any_has_a_second(client):
    job = client.submit(impossible([1, 3, 4], time_limit=1.5))
    result = job.wait()
    turns = [line.split()[1:4:2] for line in log_of(job).splitlines() if " runs on " in line]
    assert turns[:3] == [["1:", "1"], ["3:", "1"], ["4:", "1"]] and len(turns) > 3
    for expert in result.experts:
        assert (expert.state, expert.solved, expert.greedy_return) == ("succeeded", False, 0)
        assert expert.reason == "time_limit: all 1.5 CPU seconds are spent, and no route was found"
        assert 1.3 < expert.cpu_seconds < 3.1  # with distilling, which takes up to 1.2
        assert json.loads(Path(expert.solution).read_text())["completed"] is False
        assert load_policy(expert.policy).metadata["steps"] == expert.steps


@pytest.mark.slow
def test_slices_and_a_killed_worker_change_no_expert(client, tmp_path, monkeypatch):
    spec = experts_of("chaser", [2], checkpoint_every=0.2, algorithm={"refine_steps": 20_000})
    job = client.submit(spec)
    status = once(job, lambda status: status.checkpoint_steps > 0 and status.workers)
    psutil.Process(status.workers[0].pid).kill()
    monkeypatch.setenv("LEVELFLEET_FIRST_SLICE", "1000")
    (plain,) = run_serial(spec | {"resources": {"device": "cpu"}}, tmp_path).experts
    (expert,) = job.wait().experts
    assert expert.solved and expert.steps == plain.steps
    assert weights(expert.policy) == weights(plain.policy)
    assert "died" in log_of(job) and "restored the checkpoint" in log_of(job)


def test_reuse_and_resume_do_only_what_is_missing(client):
    first = client.submit(experts_of("maze", [0, 1], steps=300))
    solved, unsolved = first.wait().experts
    assert solved.solved and not unsolved.solved and 250 < unsolved.steps <= 300
    assert unsolved.reason.startswith("steps: all 300 are spent")
    with pytest.raises(BadInput, match="nothing left to do"):
        first.resume()
    same = client.submit(experts_of("maze", [0, 1], steps=300, reuse=first.id))
    assert same.status().state == "succeeded"

    more = client.submit(experts_of("maze", [0, 1, 2], reuse=first.id))
    kept, continued, new = more.wait().experts
    assert kept.solved and continued.solved and new.solved
    assert Path(kept.policy).read_bytes() == Path(solved.policy).read_bytes() != b""
    assert Path(kept.policy).is_relative_to(more.status().folder)
    assert "level 0: attempt" not in log_of(more)
    assert f"level 1: restored the checkpoint of step {unsolved.steps}" in log_of(more)
    assert not first.status().experts[1].solved

    first.resume(steps="1M")
    assert first.wait().levels_solved == 2 and log_of(first).count("level 0: attempt") == 1


@pytest.mark.parametrize(
    ("field", "changes", "words"),
    [
        ("reuse", {"env.mode": "hard"}, "has env.mode: easy, and this one has hard"),
        ("reuse", {"reuse": "j0123456789"}, "reuse: there is no job"),
        ("reuse", {"reuse": "../other"}, "is not a job's id"),
        ("init_from", {"algorithm": "ppo", "env.levels": [0, 5]}, "has no policy for level 5"),
        ("init_from", {"algorithm": "ppo", "network": "nature"}, "has network.name: mlp"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(client, field, changes, words):
    source = client.submit(experts_of("maze", [0]))
    source.wait()
    folders = set((client.home / "jobs").iterdir())
    with pytest.raises(BadInput, match=words):
        client.submit(experts_of("maze", [0], **{field: source.id}), changes)
    assert set((client.home / "jobs").iterdir()) == folders
    assert len(client.jobs()) == len(folders)


def test_ppo_starts_from_a_distilled_expert_or_another_jobs_policy(client):
    source = client.submit(experts_of("maze", [1]))
    (distilled,) = source.wait().experts
    spec = experts_of("maze", [1], algorithm="ppo", init_from=source.id, steps=2048)
    (at_once,) = client.submit(spec).wait().experts
    assert (at_once.solved, at_once.steps) == (True, 0)
    (further,) = client.submit(spec | {"stop_when_solved": False}).wait().experts
    assert further.steps == 2048 and weights(further.policy) != weights(distilled.policy)
    assert metrics_in(Path(further.policy).parent)[0]["episode_completed"] == 1

    trained = client.submit(TINY)
    policy = trained.wait().policy
    still = client.submit(TINY, {"init_from": trained.id, "seed": 1, "algorithm.learning_rate": 0})
    assert weights(still.wait().policy) == weights(policy)


@pytest.mark.slow
def test_robustifying_teaches_an_expert_to_recover(client):
    plain = client.submit(experts_of("heist", [1]))
    (brittle,) = plain.wait().experts
    options = {"robustify": True, "noise": 0.3, "target": 0.9, "refine_steps": 3000}
    job = client.submit(experts_of("heist", [1], algorithm=options, reuse=plain.id))
    (robust,) = job.wait().experts
    assert robust.solved and robust.robustness >= 0.8 and robust.stage == "train"
    assert robust.steps > brittle.steps and robust.cpu_seconds > brittle.cpu_seconds
    assert "learner-" in log_of(job) and "actor-" in log_of(job)
    assert play("heist", robust)[2] == 1
    assert play("heist", robust, batch=20, noise=0.3)[2] >= 0.8
