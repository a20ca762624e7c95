"""Evaluations, replays and pipelines, through the cluster."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from levelfleet import BadInput, JobFailed, load_policy, load_replays, load_spec, run_serial
from tests.cluster.helpers import ENDLESS, ROOT, TINY, UPDATE, command, once, weights

FISH = {"id": "procgen/bigfish", "max_episode_steps": 40}
QUICK = TINY | {"network": {"name": "mlp", "hidden": 4, "pool": 8}}
MAZES = {"id": "procgen/maze", "levels": "0-2"}


def evaluation(policy, levels, **fields):
    return {"kind": "evaluate", "policy": str(policy), "env": FISH | {"levels": levels}} | fields


def episodes(status):
    return pyarrow.parquet.read_table(Path(status.folder, "episodes.parquet")).to_pylist()


@pytest.fixture(scope="module")
def trained(shared_cluster):
    suites = {"train": {}, "test": {"levels": "all"}, "hard": {"levels": [50], "mode": "hard"}}
    extras = {"every": 2 * UPDATE, "sample": 4, "episodes": 2, "suites": suites}
    spec = QUICK | {"steps": 5 * UPDATE, "milestones": [UPDATE], "checkpoint_every": 1e-3}
    return shared_cluster.submit(spec | {"evaluation": extras, "sampler": "plr"}).wait()


def test_a_train_job_evaluates_its_suites_at_intervals_milestones_and_the_end(trained):
    assert trained.steps == trained.budget == 5 * UPDATE
    assert [(s.steps // UPDATE, s.suite, s.split, s.episodes) for s in trained.scores] == [
        (updates, *suite)
        for updates in (1, 2, 4, 5)
        for suite in (("hard", "held_out", 2), ("test", "held_out", 8), ("train", "train", 8))
    ]
    *_, test, train = trained.scores
    assert test.gap == train.mean - test.mean
    assert all((row["level"] > 9) == row["held_out"] for row in episodes(trained))


def test_exactly_the_named_levels_are_played_and_results_repeat_anywhere(client, trained, tmp_path):
    spec = evaluation(trained.id, [7, 3, 900001], episodes=30, seed=4)
    status = client.submit(spec).wait()
    assert status.tasks == 3
    assert [(r.level, len(r.returns), r.held_out) for r in status.results] == [
        (3, 30, False), (7, 30, False), (900001, 30, True),
    ]  # fmt: skip
    assert [score.split for score in status.scores] == ["train", "held_out", "all"]
    rows = episodes(status)
    assert [row["return"] for row in rows] == [x for r in status.results for x in r.returns]
    with Path(status.folder, "episodes.csv").open() as file:
        assert [int(row["length"]) for row in csv.DictReader(file)] == [r["length"] for r in rows]

    local = shutil.copy(trained.policy, tmp_path / "my policy.safetensors")
    assert episodes(client.submit(spec | {"policy": str(local)}).wait()) == rows
    assert episodes(run_serial(spec | {"policy": str(local)}, tmp_path)) == rows
    assert episodes(client.submit(spec | {"seed": 5}).wait()) != rows


@pytest.mark.parametrize("updates", [2, 4, 5])
def test_a_policy_can_be_taken_from_the_middle_of_training(client, trained, updates):
    status = client.submit(evaluation(f"{trained.id}@{updates * UPDATE - 1}", [1])).wait()
    kept = Path(trained.folder, f"milestones/step-{updates * UPDATE:012}.safetensors")
    assert weights(Path(status.folder, "inputs/policy.safetensors")) == weights(kept)
    assert status.scores[0].steps == updates * UPDATE


def test_a_checkpoint_serves_as_a_policy(client):
    spec = QUICK | {"checkpoint_every": 1e-3}
    longer, shorter = (client.submit(spec | {"steps": n * UPDATE}).wait() for n in (3, 2))
    status = client.submit(evaluation(f"{longer.id}@{2 * UPDATE}", [1])).wait()
    taken = Path(status.folder, "inputs/policy.safetensors")
    assert weights(taken) == weights(shorter.policy)
    assert load_policy(taken).metadata["steps"] == 2 * UPDATE


def test_what_cannot_be_evaluated_is_refused_at_submission(client, trained, tmp_path):
    (junk := tmp_path / "junk.safetensors").write_text("not a policy")
    before = len(client.jobs())
    for spec, words in [
        (evaluation("j0123456789", [1]), "policy: there is no job"),
        (evaluation(f"{trained.id}@1M", [1]), "no checkpoint of step 1,000,000; those kept are"),
        (evaluation(trained.id, "5-20", held_out=True), "levels 5-9 are trained on"),
        (evaluation(trained.policy, "5-20", held_out=True), "levels 5-9 are trained on"),
        (evaluation(trained.policy, [1]) | {"env": "atari/pong"}, "does not fit atari/pong"),
        (evaluation(trained.id, [1], cross=True), "cross is for an experts job"),
        (evaluation(junk, [1]), "not a whole Levelfleet policy"),
        (evaluation(tmp_path / "gone.safetensors", [1]), "there is no file"),
        (evaluation("upload:" + "0" * 64, [1]), "no such upload"),
    ]:
        with pytest.raises(BadInput, match=words):
            client.submit(spec)
    assert len(client.jobs()) == before


def test_with_unlimited_training_levels_nothing_is_held_out(client):
    spec = QUICK | {"env": FISH | {"levels": "all"}, "steps": 1, "evaluation": {"sample": 2}}
    status = client.submit(spec).wait()
    assert any("nothing is held out" in warning for warning in status.warnings)
    assert {score.split for score in status.scores} == {"train"}


def test_experts_give_a_matrix_and_replays_without_their_unsolved_levels(client, tmp_path):
    search = {"kind": "experts", "env": MAZES, "algorithm": {"refine_steps": 0}}
    solved = client.submit(search | {"env": MAZES | {"levels": "0-1"}}).wait()
    more = MAZES | {"levels": [0, 1, 4]}
    experts = client.submit(search | {"env": more, "reuse": solved.id, "steps": 1})
    short = MAZES | {"levels": "0-1", "max_episode_steps": 50}
    matrix = client.submit({"kind": "evaluate", "policy": solved.id, "env": short, "cross": True})
    replays = client.submit({"kind": "replays", "policy": experts.id, "env": more})
    cells = {(r.expert, r.level): (r.returns, r.held_out) for r in matrix.wait().results}
    assert cells[0, 0] == cells[1, 1] == ([10], False) and cells[0, 1][1] and len(cells) == 4
    assert "levels 4-4 are unsolved, and are left out" in replays.wait().warnings[0]
    replays.download(tmp_path)
    assert [(t.level, t.completed) for t in load_replays(tmp_path)] == [(0, True), (1, True)]
    assert not (tmp_path / "inputs").exists()


def states(status):
    return {job.name: job.state for job in status.jobs}


def test_a_failed_job_stops_only_what_needs_it_and_the_pipeline_resumes(client):
    blocker = client.submit(ENDLESS | {"network": QUICK["network"]})
    once(blocker, lambda status: status.steps)
    jobs = {
        "first": evaluation(blocker.id, [1]),
        "source": QUICK | {"algorithm": TINY["algorithm"] | {"learning_rate": 1e30}},
        "after": evaluation("$source", [20]),
        "last": {"kind": "compare", "evaluations": ["$after"]},
        "apart": evaluation("random", [1]),
    }
    job = client.submit({"jobs": jobs})
    status = once(job, lambda s: (states(s)["last"], states(s)["apart"]) == ("failed", "succeeded"))
    members = {member.name: member for member in status.jobs}
    assert members["first"].waiting == f"waiting for job {blocker.id}"
    assert members["after"].error == f"it needs job {members['source'].id}, which failed"
    assert status.state == "running"

    assert states(job.cancel())["first"] == "cancelled"
    blocker.cancel()
    blocker.resume(blocker.status().steps + UPDATE)
    client.job(members["source"].id).resume(changes={"algorithm.learning_rate": 1e-4})
    job.resume()
    assert set(states(job.wait()).values()) == {"succeeded"}
    assert any(line.message.startswith("after: played") for line in job.logs())


def test_a_failed_pipeline_names_its_first_failure_and_is_not_compared_without_it(client):
    matrix = {"algorithm.learning_rate": [1e-4, 1e30]}
    job = client.submit(QUICK | {"name": "lr", "evaluation": {"sample": 1}, "matrix": matrix})
    with pytest.raises(JobFailed, match=r"1 of 2 jobs failed; lr learning_rate=1e\+30 .*diverged"):
        job.wait()
    with pytest.raises(BadInput, match="has no final scores"):
        client.compare([job])


def test_results_that_cannot_be_stored_fail_the_job_and_resuming_mends_it(client):
    blocker = client.submit(ENDLESS | {"network": QUICK["network"]})
    job = client.submit(evaluation(blocker.id, "all", sample=2))
    (obstacle := Path(job.status().folder, "episodes.csv")).mkdir()
    blocker.resume(once(blocker, lambda status: status.steps) and blocker.cancel().steps + 1)
    blocker.wait()
    job.resume()
    assert "cannot store its results" in job.wait(check=False).error
    obstacle.rmdir()
    job.resume()
    assert len(episodes(job.wait())) == 2


def test_a_sweep_is_compared_from_the_cluster_and_from_folders(client, tmp_path):
    suites = {"sample": 3, "suites": {"test": {"levels": "all"}}}
    matrix = {"seed": [0, 1], "sampler": ["uniform", "round_robin"]}
    job = client.submit(QUICK | {"steps": 1, "evaluation": suites, "matrix": matrix})
    members = job.wait().jobs
    found = client.compare([job])
    assert [(m.method, m.seeds) for m in found.methods] == [
        ("ppo", 2), ("ppo+round_robin", 2),
    ]  # fmt: skip
    assert client.runs(job).groupby("method")["seed"].agg(set).tolist() == [{0, 1}, {0, 1}]
    assert not found.warnings and found.methods[0].iqm.low is not None
    job.download(tmp_path)
    done = command("compare", f"mine={tmp_path / members[0].id}", "--json")
    assert json.loads(done.stdout)["methods"][0]["method"] == "mine"
    assert "one seed" in done.stderr
    assert client.compare([str(tmp_path)]) == found
    assert "CHANCE TO BEAT" in command("compare", job.id, "--home", client.home).stdout


def shrunk(job):
    """The same job, with next to nothing to do."""
    if "env" not in job:
        return job
    env = job["env"]
    if not env["id"].startswith("atari/"):
        env["levels"] = "all" if env["levels"] == "all" else "0-1"
    if job["kind"] in ("evaluate", "replays"):
        env["max_episode_steps"] = 5 if job["kind"] == "evaluate" else None
        return job | {"sample": 2}
    agent = job["algorithm"]
    if job["kind"] == "experts":
        env["id"], agent["refine_steps"] = "procgen/maze", 0
        agent |= {"target": 0} if agent["robustify"] else {}
        return job
    sizes = {"envs": 4, "batch_envs": 4, "rollout": 4, "epochs": 1, "minibatches": 1, "batch": 16}
    sizes |= {"min_leaf": 2}
    agent |= {name: size for name, size in sizes.items() if name in agent}
    for number, phase in enumerate(job["phases"], start=1):
        phase["at"] = 16 * number
    if suites := job["evaluation"]:
        suites |= {"every": None, "sample": 2}
        for suite in suites["suites"].values():
            suite["env"]["max_episode_steps"] = 5
    return job | {"steps": 16 * (len(job["phases"]) + 1), "resources": {}}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
@pytest.mark.slow
def test_a_small_version_of_each_example_runs(client, path):
    narrowed = {"matrix": {"env.id": ["procgen/maze"]}} if "matrix:\n" in path.read_text() else {}
    spec = load_spec(path, narrowed).to_dict()
    if "jobs" in spec:
        spec["jobs"] = {key: shrunk(job) for key, job in spec["jobs"].items()}
    status = client.submit(shrunk(spec)).wait()
    assert status.steps > 0
    for comparison in (job.comparison for job in status.jobs if job.kind == "compare"):
        assert comparison.games == ["procgen/maze"]
        assert all("one seed" in warning for warning in comparison.warnings)
    if path.name == "study.yaml":
        assert {(m.method, m.seeds) for m in comparison.methods} == {
            ("ppo", 3), ("plr", 3), ("pse", 3), ("bc", 3),
        }  # fmt: skip
