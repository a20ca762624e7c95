"""A name, or the start of an id, stands for a job."""

import json
import shutil

import pytest

from levelfleet import BadInput, SpecError, load_spec, open_job, run_serial
from levelfleet.core.naming import Named, pick_job
from tests.commands import refusal, succeeds

QUICK = {
    "env": "gym/CartPole-v1",
    "algorithm": {"envs": 2, "rollout": 8, "minibatches": 1},
    "steps": 16,
}
NAMES = {
    "j0a00000001": "base",
    "j0a00000002": "twin",
    "j0b00000003": "twin",
    "j1c00000004": "j0b0",
    "j2d00000005": "j0a00000001",
    "j3e00000006": "j9999999999",
}
JOBS = [Named(job_id, name, "succeeded", 0) for job_id, name in NAMES.items()]


@pytest.mark.parametrize(
    ("text", "meant"), [("base", "j0a00000001"), ("j1c0", "j1c00000004"), ("j0a00000001",) * 2]
)
def test_what_fits_one_job_stands_for_it(text, meant):
    assert pick_job(text, JOBS) == meant


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("twin", "fits 2 jobs.*j0a00000002.*j0b00000003"),
        ("j0a0", "fits 2 jobs.*base.*twin"),
        ("j0b0", "fits 2 jobs.*j0b00000003.*j1c00000004"),
        ("j1", "at least 4.*j1c00000004"),
        *((text, "there is no job") for text in ("bas", "Base", "", "j9999999999")),
    ],
)
def test_nothing_is_guessed(text, words):
    with pytest.raises(BadInput, match=f"(?s){words}"):
        pick_job(text, JOBS)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    home = tmp_path_factory.mktemp("named")
    base = run_serial(QUICK | {"name": "base", "milestones": [16]}, home)
    matrix = {"name": "sweep", "matrix": {"seed": [0, 1]}, "evaluation": {"episodes": 2}}
    return home, base, run_serial(QUICK | matrix, home)


def test_commands_take_names_and_need_no_cluster(study, tmp_path):
    home, base, sweep = shutil.copytree(study[0], tmp_path / "home"), *study[1:]

    def answer(*arguments):
        return json.loads(succeeds(*arguments, "--home", home, "--json"))

    assert answer("status", "base")["id"] == answer("status", base.id[:7])["id"] == base.id
    assert answer("logs", "base") == answer("logs", base.id)
    assert answer("download", "base", "--out", tmp_path / "copy")["id"] == base.id
    assert len(answer("jobs")) == 4
    compared = answer("compare", "lr=1=sweep seed=0,sweep seed=1")
    assert [(m["method"], m["seeds"]) for m in compared["methods"]] == [("lr=1", 2)]
    assert answer("compare", "sweep seed=1")["methods"][0]["seeds"] == 1
    assert "no job 'nobody'" in refusal("compare", "a=sweep,nobody", "--home", home)
    assert answer("run", "--serial", "--resume", "base", "--set", "steps=32")["steps"] == 32

    twin = run_serial(QUICK | {"name": "base"}, home)
    error = refusal("delete", "sweep", "base", "--home", home)
    assert base.id in error and twin.id in error and len(answer("jobs")) == 5
    with pytest.raises(SpecError, match="init_from: 'base' fits 2 jobs"):
        load_spec(QUICK | {"init_from": "base"}, home=home)
    assert answer("delete", "sweep", sweep.id[:9]) == {"deleted": [sweep.id]}


def test_a_spec_keeps_the_ids_of_the_jobs_that_it_names(study):
    home, base, sweep = study
    play = {"kind": "evaluate", "env": QUICK["env"], "policy": "base@16"}
    table = {"kind": "compare", "evaluations": ["sweep seed=0", sweep.jobs[1].id[:8]]}
    heir = QUICK | {"init_from": "base"}
    jobs = load_spec({"jobs": {"play": play, "table": table, "heir": heir}}, home=home).jobs
    assert jobs["play"].policy == f"{base.id}@16" and jobs["heir"].init_from == base.id
    assert jobs["table"].evaluations == tuple(job.id for job in sweep.jobs)


@pytest.mark.parametrize("policy", ["base", "base@16"])
def test_a_forgotten_dollar_does_not_take_an_older_job_of_that_name(study, policy):
    play = {"kind": "evaluate", "env": QUICK["env"], "policy": policy}
    with pytest.raises(SpecError, match=r"^jobs.play.policy: write \$base for this pipeline's"):
        load_spec({"jobs": {"play": play, "base": QUICK}}, home=study[0])


def test_a_folder_comes_before_a_name_except_in_status(study, tmp_path, monkeypatch):
    home, base, sweep = study
    monkeypatch.chdir(tmp_path)
    open_job("sweep seed=0", home).download("base")
    assert open_job("base", home).status().id == sweep.jobs[0].id
    assert base.id in succeeds("status", "base", "--home", home)
