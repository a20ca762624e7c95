"""Learning and reproducibility through Ray, gRPC and Redis."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from procgen import ProcgenGym3Env

from levelfleet import BadInput, JobFailed, load_policy, run_serial
from tests.cluster.helpers import (
    ENDLESS,
    STEADY,
    TINY,
    UPDATE,
    command,
    log_of,
    metrics,
    once,
    outcome_in,
    weights,
)

ATARI = {
    "env": {"id": "atari/breakout", "max_episode_steps": 20},
    "algorithm": {"envs": 4, "rollout": 16, "epochs": 1, "minibatches": 2},
    "network": {"name": "nature", "hidden": 32},
    "steps": 192,
}


@pytest.mark.parametrize("agent", ["ppo", "appo", "impala"])
def test_each_agent_learns_to_balance_a_pole(client, agent):
    job = client.submit({"env": "gym/CartPole-v1", "algorithm": agent, "steps": "400k"})
    once(job, lambda status: (status.mean_return or 0) > 100, seconds=200)
    rows = metrics(job.cancel())
    assert rows[0]["mean_return"] < 35  # a random policy gets about 22
    lag = max(row["policy_lag_max"] for row in rows)
    assert lag == 0 if agent == "ppo" else 0 < lag <= 8


def test_ppo_experts_complete_their_levels_in_stock_procgen(client, tmp_path):
    env = {"id": "procgen/maze", "levels": [3, 0, 2]}
    job = client.submit({"kind": "experts", "env": env, "algorithm": "ppo"})
    early = once(job, lambda status: status.levels_solved > 0)
    level = next(expert.level for expert in early.experts if expert.solved)
    (copy,) = job.download(tmp_path / "early.safetensors", level=level)

    result = job.wait()
    assert [(e.level, e.solved, e.greedy_return) for e in result.experts] == [
        (level, True, 10) for level in (0, 2, 3)
    ]
    assert result.steps < result.budget / 3
    for expert in result.experts:
        assert expert.level != level or copy.read_bytes() == Path(expert.policy).read_bytes()
        policy = load_policy(expert.policy)
        env = ProcgenGym3Env(
            1, "maze", distribution_mode="easy", start_level=expert.level, num_levels=1
        )
        ended = [False]
        while not ended[0]:
            env.act(policy.act(env.observe()[1]["rgb"], greedy=True))
            reward, _, ended = env.observe()
        assert reward[0] == 10


def test_an_unsolved_level_is_a_result_and_a_failed_one_spares_the_rest(client):
    blockers = [client.submit(ENDLESS | {"priority": 1}) for _ in range(2)]
    env = {"id": "procgen/maze", "levels": [1, 6, 7], "max_episode_steps": 3}
    job = client.submit({"kind": "experts", "env": env, "algorithm": "ppo", "steps": 1024})
    obstacle = Path(job.status().folder, "levels/6")
    obstacle.parent.mkdir()
    obstacle.write_text("a file where the level's folder belongs")
    for blocker in blockers:
        blocker.cancel()

    with pytest.raises(JobFailed, match="1 of 3 levels failed; level 6") as failure:
        job.wait()
    experts = failure.value.status.experts
    assert [expert.state for expert in experts] == ["succeeded", "failed", "succeeded"]
    assert (experts[0].solved, experts[0].greedy_return, experts[0].steps) == (False, 0, 1024)

    obstacle.unlink()
    job.resume()
    assert job.wait().levels_done == 3
    assert log_of(job).count("level 1: unsolved") == 1


@pytest.mark.parametrize("spec", [TINY, ATARI], ids=["procgen", "atari"])
def test_synchronous_ppo_gives_the_same_bits_however_it_is_run(client, tmp_path, spec):
    one, two = (client.submit(spec, {"resources.actors": count}) for count in (1, 2))
    serial = run_serial(spec | {"resources": {"threads": 1, "device": "cpu"}}, tmp_path)
    assert weights(one.wait().policy) == weights(two.wait().policy) == weights(serial.policy)
    assert [log_of(job).count("actor-") for job in (one, two)] == [1, 2]
    assert weights(run_serial(spec | {"seed": 1}, tmp_path).policy) != weights(serial.policy)


def test_several_games_give_the_same_bits_and_scores_however_they_are_run(client, tmp_path):
    env = TINY["env"] | {"id": ["procgen/bigfish", "procgen/maze"]}
    spec = TINY | {"env": env, "resources": {"shard_size": 2}, "evaluation": {"sample": 2}}
    shared = client.submit(spec, {"resources.actors": 2}).wait()
    serial = run_serial(spec, tmp_path)
    assert weights(shared.policy) == weights(serial.policy)
    assert shared.game_returns == serial.game_returns and list(shared.game_returns) == env["id"]
    assert shared.scores == serial.scores and [s.env for s in shared.scores] == env["id"] * 2


def test_overlap_gives_the_same_bits_however_it_is_run_and_through_faults(client, tmp_path):
    spec = STEADY | {"sampler": "plr", "steps": 40 * UPDATE}
    spec["algorithm"] = spec["algorithm"] | {"overlap": True}
    job = client.submit(spec)
    status = once(job, lambda status: status.checkpoint_steps, pause=0.01)
    os.kill(next(w.pid for w in status.workers if w.role == "actor"), signal.SIGKILL)
    assert job.cancel().steps < status.budget
    job.resume(changes={"resources.actors": 1})
    serial = run_serial(spec | {"resources": {"device": "cpu"}}, tmp_path)
    assert outcome_in(job.wait().folder) == outcome_in(serial.folder)
    assert [row["policy_lag"] for row in metrics(job.status())] == [0] + [1] * 39


def test_the_learner_can_choose_its_actors_actions(client):
    spec = {"env": "gym/CartPole-v1", "resources": {"inference": "learner"}, "steps": "400k"}
    job = client.submit(spec)
    once(job, lambda status: (status.mean_return or 0) > 60)
    assert {row["remote_inference"] for row in metrics(job.cancel())} == {1}


def test_a_job_folder_holds_the_spec_versions_metrics_and_two_checkpoints(client):
    result = client.submit(TINY | {"steps": 700, "checkpoint_every": 0.001}).wait()
    folder = Path(result.folder)
    assert result.steps == result.checkpoint_steps == 768
    assert json.loads((folder / "spec.json").read_text())["algorithm"]["gamma"] == 0.999
    assert json.loads((folder / "versions.json").read_text())["numpy"] == np.__version__
    assert [row["steps"] for row in metrics(result)] == list(range(128, 769, 128))
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == [
        "step-000000000640.safetensors",
        "step-000000000768.safetensors",
    ]


def test_unrolls_and_downloads_above_four_mebibytes(client, tmp_path):
    spec = {
        "env": {"id": "procgen/coinrun", "levels": "all"},
        "algorithm": {"envs": 128, "rollout": 40, "epochs": 1},
        "resources": {"shard_size": 128},
        "network": {"name": "mlp", "hidden": 128},
        "steps": 1,
    }
    job = client.submit(spec)
    result = job.wait()
    assert "gathers before it first learns" in result.warnings[0]
    assert result.steps == 128 * 40
    (copy,) = job.download(tmp_path / "policy.safetensors")
    assert copy.stat().st_size > 4 * 2**20
    assert copy.read_bytes() == Path(result.policy).read_bytes()


@pytest.mark.gpu
def test_a_whole_job_trains_on_the_gpu(tmp_path):
    import torch

    from levelfleet import Client

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with Client.local(tmp_path) as cluster:
        result = cluster.submit(TINY).wait()
    assert json.loads(Path(result.folder, "versions.json").read_text())["device"] == "cuda"


@pytest.mark.slow
def test_a_profile_names_the_bottleneck(client):
    light = {"network": {"name": "mlp", "hidden": 1, "pool": 8}, "env": "procgen/bossfight"}
    once_through = TINY["algorithm"] | {"epochs": 1, "minibatches": 1}
    starved = client.submit(TINY | light | {"algorithm": once_through, "steps": 8 * UPDATE})
    with pytest.raises(BadInput, match="has made no update yet"):
        client.submit({"kind": "evaluate", "policy": starved.id, "env": "procgen/maze"}).profile()
    starved.wait()
    busy = client.submit(TINY | {"algorithm": TINY["algorithm"] | {"epochs": 20}})
    busy.wait()
    assert (starved.profile().bottleneck, busy.profile().bottleneck) == ("actors", "learner")
    for side in ("actors", "learner"):
        shares = [phase.share for phase in busy.profile().phases if phase.side == side]
        assert min(shares) > 0 and sum(shares) == pytest.approx(1)
    assert "bottleneck: learner" in command("profile", busy.id, "--home", client.home).stdout
