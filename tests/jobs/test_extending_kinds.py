"""A job kind that another package adds."""

from pathlib import Path

import pytest

from benchmarks.common import plug_ins
from levelfleet import SpecError, load_policy, load_spec, open_job, run_serial, spec_schema
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.core.records import Ending
from levelfleet.store import jobs as stored_jobs
from tests.commands import succeeds
from tests.fleet import Cluster, node
from tests.plugin.toy_kind import ENTRY_POINTS, Census

TRAIN = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}
CENSUS = {"kind": "census", "of": "$train"}


def test_it_waits_for_its_source_in_a_matrix_and_outlives_its_plug_in(tmp_path):
    jobs = {"train": TRAIN, "census": CENSUS | {"prefixes": ["", "nothing"]}}
    with plug_ins(ENTRY_POINTS):
        assert "census" in str(spec_schema())
        pipeline = run_serial({"matrix": {"network.hidden": [4, 8]}, "jobs": jobs}, tmp_path)
    trained, counted = pipeline.jobs[:2], pipeline.jobs[2:]
    for train, census in zip(trained, counted, strict=True):
        weights = sum(array.size for array in load_policy(train.policy).weights().values())
        counts = [int(Path(census.folder, f"count-{n}.txt").read_text()) for n in (0, 1)]
        assert counts == [weights, 0] and (census.state, census.tasks_done) == ("succeeded", 2)
    assert open_job(census.id, tmp_path).status().to_dict()["kind"] == "census"
    succeeds("delete", pipeline.id, "--home", tmp_path)


def test_its_options_and_its_sources_are_checked():
    random = {"kind": "evaluate", "env": "procgen/maze", "policy": "random"}
    with plug_ins(ENTRY_POINTS):
        with pytest.raises(SpecError, match="prefixs: unknown key; did you mean 'prefixes'"):
            load_spec(CENSUS | {"prefixs": []})
        with pytest.raises(SpecError, match=r"census\.of: job \$train is of kind evaluate"):
            load_spec({"jobs": {"train": random, "census": CENSUS}})


@pytest.mark.parametrize(("prefixes", "state"), [(["trouble", ""], "failed"), ([], "succeeded")])
def test_it_ends_with_no_task_and_with_one_that_cannot_start(tmp_path, prefixes, state):
    with plug_ins(ENTRY_POINTS):
        jobs = {"train": TRAIN, "census": CENSUS | {"prefixes": prefixes}}
        census = run_serial({"jobs": jobs}, tmp_path).jobs[1]
    assert (census.state, census.tasks_done) == (state, len(prefixes))
    assert census.error == ("RuntimeError: it cannot be prepared" if prefixes else None)


def _cluster_with_census(home):
    """The census is held until its source, which has an empty policy, ends."""
    cluster = Cluster(home)
    (training,) = cluster.run(TRAIN, node("a"))
    training.attempt.folder.policy.touch()
    census = cluster.lifecycle.submit(load_spec(CENSUS | {"of": cluster.job}))
    return cluster, training, census


@pytest.mark.parametrize("when", ["held", "queued", "running"])
def test_a_job_whose_plug_in_is_gone_fails_and_stops_no_other(tmp_path, when):
    with plug_ins(ENTRY_POINTS):
        cluster, training, census = _cluster_with_census(tmp_path)
        if when != "held":
            cluster.scheduler.end(training, Ending("finished"))
        if when == "running":
            assert cluster.groups()
    cluster.lifecycle.store.close()
    stored_jobs._spec_in.cache_clear()

    (cluster := Cluster(tmp_path)).lifecycle.recover()
    for group in cluster.groups(node("a")):
        cluster.scheduler.end(group, Ending("finished"))
    job = describe_job(cluster.lifecycle.job(census), {}, details=True)
    assert job.state == "failed" and "'census'" in job.error
    assert cluster.run(TRAIN) and cluster.state == "running"


@pytest.mark.parametrize("hook", ["summary", "details", "tidy", "write_outcome"])
def test_a_fault_in_what_only_describes_or_tidies_fails_nothing(tmp_path, monkeypatch, hook):
    monkeypatch.setattr(Census, hook, lambda *arguments: 1 / 0)
    with plug_ins(ENTRY_POINTS):
        cluster, training, census = _cluster_with_census(tmp_path)
        cluster.scheduler.end(training, Ending("finished"))
        cluster.scheduler.end(cluster.groups()[0], Ending("finished"))
        assert {job.state for job in describe_jobs(cluster.lifecycle.store, {})} == {"succeeded"}
        job = describe_job(cluster.lifecycle.job(census), {}, details=True)
    assert ("ZeroDivisionError" in str(job.warnings)) == (hook in ("summary", "details"))


@pytest.mark.parametrize(("stage", "plan"), [("count", ""), ("cuont", "{}"), ("train", "{}")])
def test_a_task_that_no_worker_could_take_fails_its_job(tmp_path, monkeypatch, stage, plan):
    monkeypatch.setattr(Census, "plan", lambda self: self.job.add_task(stage, plan))
    with plug_ins(ENTRY_POINTS):
        cluster, training, census = _cluster_with_census(tmp_path)
        cluster.scheduler.end(training, Ending("finished"))
        assert not cluster.groups()
    assert "a task needs a plan" in cluster.lifecycle.job(census)["error"]
