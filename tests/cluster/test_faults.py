"""Real processes die or freeze, and the job ends as if they had not.

Lost hosts and a full disk need root, and are in tests/deploy.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from levelfleet import Client, JobFailed
from levelfleet.training.learner.checkpoint import Checkpoint
from levelfleet.transport.v1 import jobs_pb2
from tests.cluster.helpers import (
    ENDLESS,
    STEADY,
    TINY,
    UPDATE,
    cluster_processes,
    log_of,
    metrics,
    once,
    outcome_in,
    process_named,
    start_up,
    survivors,
    until,
)
from tests.helpers import assert_same_arrays


def under_way(client, spec=STEADY):
    job = client.submit(spec)
    return job, once(job, lambda status: status.checkpoint_steps > 0)


def worker(status, role):
    return psutil.Process(next(worker.pid for worker in status.workers if worker.role == role))


def checkpoints(status):
    return sorted(Path(status.folder, "checkpoints").glob("*.safetensors"))


@pytest.mark.parametrize(("harm", "words"), [("kill", "died"), ("suspend", "was silent for")])
def test_a_lost_actor_is_replaced(client, undisturbed, harm, words):
    job, status = under_way(client)
    getattr(victim := worker(status, "actor"), harm)()
    assert outcome_in(job.wait().folder) == undisturbed
    assert words in log_of(job) and "takes over shards" in log_of(job)
    assert "attempt 2" not in log_of(job)
    until(lambda: not survivors([victim]), 30, "the end of the lost actor")


def test_a_killed_learner_resumes_from_its_checkpoint(client, undisturbed):
    job, status = under_way(client)
    worker(status, "learner").kill()
    result = job.wait()
    assert outcome_in(result.folder) == undisturbed
    assert "died" in log_of(job) and "restored the checkpoint of step" in log_of(job)
    versions = [row["weight_version"] for row in metrics(result)]
    assert versions == sorted(set(versions))


def test_a_learner_killed_during_a_checkpoint_resumes_from_the_one_before(client, undisturbed):
    job, status = under_way(client, STEADY | {"checkpoint_every": 0.001})
    learner = worker(status, "learner")
    while True:  # steps are reported, and then saved
        once(job, lambda status: status.steps > status.checkpoint_steps, pause=0)
        learner.suspend()
        time.sleep(0.3)
        if (status := job.status()).steps > status.checkpoint_steps:
            break
        learner.resume()
    learner.kill()
    assert outcome_in(job.wait().folder) == undisturbed
    assert f"restored the checkpoint of step {status.checkpoint_steps:,}" in log_of(job)


def test_weights_are_published_again_to_an_empty_redis(client):
    algorithm = STEADY["algorithm"] | {"name": "appo", "batch_envs": 4}
    job, _ = under_way(client, STEADY | {"algorithm": algorithm})
    process_named(client.home, "redis-server").kill()
    result = job.wait()
    assert result.steps == result.budget
    assert "Redis lost the weights; published them again" in log_of(job)
    assert max(row["policy_lag_max"] for row in metrics(result)[-10:]) <= 3


def test_a_killed_coordinator_forgets_nothing(client, undisturbed):
    job, _ = under_way(client)
    request = jobs_pb2.SubmitRequest(spec=json.dumps(TINY), request_id="reply lost")
    with ThreadPoolExecutor() as threads, Client(home=client.home) as other:
        waiting = threads.submit(other.job(job.id).wait)
        acknowledged, count = client._connection.call("Submit", request), len(client.jobs())
        process_named(client.home, "cluster.coordinator").kill()
        assert client._connection.call("Submit", request).id == acknowledged.id
        assert outcome_in(waiting.result().folder) == undisturbed
    assert client.job(acknowledged.id).wait().steps == TINY["steps"]
    assert len(client.jobs()) == count
    assert "the coordinator was restarted" in log_of(job)


def test_the_cluster_forms_again_after_its_head_is_killed(client, undisturbed):
    job, _ = under_way(client)
    process_named(client.home, "gcs/gcs_server").kill()
    assert outcome_in(job.wait().folder) == undisturbed
    assert "Ray's head was restarted" in log_of(job)


@pytest.mark.slow
def test_jobs_go_on_after_everything_is_killed(tmp_path, undisturbed):
    env = {"id": "procgen/maze", "levels": "0-3", "max_episode_steps": 3}
    up = start_up(tmp_path, "--cpus=2", "--gpus=0")
    try:
        with Client(home=tmp_path) as client:
            spec = {"kind": "experts", "env": env, "algorithm": "ppo", "steps": 6000}
            spec["network"] = {"name": "mlp", "pool": 8, "hidden": 4}
            experts = client.submit(spec)
            once(experts, lambda status: status.steps > 0)
            job, _ = under_way(client)
            before = once(experts, lambda status: status.levels_done > 0)
            for process in cluster_processes(tmp_path):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            up.wait()
            done = [expert for expert in before.experts if expert.state == "succeeded"]
            written = [Path(expert.policy).stat().st_mtime_ns for expert in done]

            up = start_up(tmp_path, "--cpus=2", "--gpus=0")
            assert outcome_in(job.wait().folder) == undisturbed
            assert experts.wait().levels_done == 4
            assert [Path(expert.policy).stat().st_mtime_ns for expert in done] == written
            assert "the coordinator was restarted" in log_of(experts) + log_of(job)
    finally:
        up.terminate()
        up.wait()


def test_a_truncated_checkpoint_is_passed_over_for_the_last_good_one(client, undisturbed):
    job, _ = under_way(client)
    until(lambda: len(checkpoints(job.status())) == 2)
    good, newest = checkpoints(job.cancel())
    newest.write_bytes(newest.read_bytes()[:5000])
    job.resume()
    assert outcome_in(job.wait().folder) == undisturbed
    assert "skipped the checkpoint" in log_of(job)
    assert f"restored the checkpoint of step {int(good.stem[5:]):,}" in log_of(job)


@pytest.mark.parametrize("steps_per_update", [1, 2])
def test_a_nan_fails_the_job_and_keeps_the_state_before_it(client, steps_per_update):
    job = client.submit(TINY, {"algorithm.epochs": 1, "algorithm.minibatches": steps_per_update})
    (path,) = checkpoints(job.wait())
    good = Checkpoint.loads(path.read_bytes())
    job.resume(steps=9 * UPDATE, changes={"algorithm.learning_rate": 1e30})
    with pytest.raises(JobFailed, match=r"diverged after step 384: .* NaN"):
        job.wait()
    assert_same_arrays(Checkpoint.loads(path.read_bytes()).agent, good.agent)
    job.resume(changes={"algorithm.learning_rate": 5e-4})
    assert job.wait().steps == 9 * UPDATE


def test_a_task_that_always_crashes_fails_alone_with_the_workers_error(client):
    job = client.submit(TINY)
    (path,) = checkpoints(job.wait())
    path.write_bytes(replace(Checkpoint.loads(path.read_bytes()), agent={}).dumps())
    other = client.submit(ENDLESS)
    job.resume(steps=9 * UPDATE)
    with pytest.raises(JobFailed, match=r"(?s)RuntimeError: .*Missing key.*5 failures in a row"):
        job.wait()
    assert log_of(job).count("trying again") == 4
    steps = other.status().steps
    once(other, lambda status: status.steps > steps)
    assert "attempt 2" not in log_of(other)
