"""Deleting jobs, disk use, the schema and completion."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

import levelfleet
from levelfleet import SpecError, list_jobs, load_spec, run_serial
from levelfleet.client.serial import SerialRunner
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.core.settings import Settings
from levelfleet.spec.agents import agent_names
from levelfleet.store.home import Home
from tests.cluster.helpers import ROOT
from tests.commands import refusal, succeeds
from tests.helpers import NEED_THEIR_OWN_ENVS

QUICK = {"algorithm": {"envs": 2, "rollout": 8, "minibatches": 1}, "network": "mlp", "steps": 16}


@pytest.fixture
def home(finished, tmp_path):
    return shutil.copytree(finished.home, tmp_path / "home")


def listed(home):
    return {
        job["id"]: job
        for job in json.loads(succeeds("jobs", "--offline", "--json", "--home", home))
    }


def test_delete_removes_one_job_and_all_its_files(finished, home):
    job, before = finished.train.id, listed(home)
    sizes = [path.stat().st_size for path in (home / "jobs" / job).rglob("*") if path.is_file()]
    assert before[job]["disk_bytes"] == sum(sizes)
    assert " DISK " in succeeds("jobs", "--offline", "--home", home)
    succeeds("delete", job, "--home", home)
    assert not (home / "jobs" / job).exists() and listed(home).keys() == before.keys() - {job}
    for name in (job, "..", "", "../jobs", "j%"):
        assert "there is no job" in refusal("delete", name, "--home", home)
    assert len(list((home / "jobs").iterdir())) == 2


def test_what_was_made_from_a_deleted_job_still_knows_its_levels(finished, home):
    succeeds("delete", finished.experts.id, "--home", home)
    env = {"id": "procgen/maze", "levels": "50-51", "max_episode_steps": 3}
    first = run_serial(QUICK | {"env": env}, home)
    heir = run_serial(QUICK | {"env": env | {"levels": [60]}, "init_from": first.id}, home)
    succeeds("delete", first.id, "--home", home)
    with pytest.raises(SpecError, match="50-51"):
        run_serial({"kind": "evaluate", "env": env, "policy": heir.id, "held_out": True}, home)
    with pytest.raises(levelfleet.BadInput, match="there is no job"):
        run_serial(QUICK | {"env": env, "init_from": first.id}, home)
    with SerialRunner.open(Home(home)) as runner:
        runner.resume(heir.id, {"steps": 32})
        assert runner.run(heir.id, lambda status: None).steps == 32


def test_a_job_that_has_not_ended_or_is_part_of_a_pipeline_stays(home):
    with SerialRunner.open(Home(home)) as runner:
        pipeline = runner.submit(QUICK | {"env": "gym/CartPole-v1", "matrix": {"seed": [0, 1]}})
    assert "cancel it first" in refusal("delete", pipeline, "--home", home)
    with SerialRunner.open(Home(home)) as runner:
        member = runner.run(pipeline, lambda status: None).jobs[0]
    assert f"delete {pipeline}" in refusal("delete", member.id, "--home", home)
    succeeds("delete", pipeline, "--home", home)
    assert len(listed(home)) == len(list((home / "jobs").iterdir())) == 3


def test_a_job_that_another_waits_to_use_stays(finished, home):
    with SerialRunner.open(Home(home)) as runner:
        queued = runner.submit(QUICK | {"env": "gym/CartPole-v1", "evaluation": {}})
        waiting = runner.submit({"kind": "compare", "evaluations": [finished.train.id, queued]})
    assert f"{waiting} is waiting" in refusal("delete", finished.train.id, "--home", home)


def test_an_upload_goes_with_the_last_job_that_descends_from_it(finished, home):
    (part,) = sorted(Path(finished.replays.replays).iterdir())[:1]
    spec = {"env": "procgen/maze", "network": "mlp", "steps": 2}
    cloning = {"name": "bc", "replays": str(part), "batch": 2, "minibatches": 1, "rollout": 2}
    clone = run_serial(spec | {"algorithm": cloning}, home)
    heir = run_serial(spec | QUICK | {"init_from": clone.id}, home)
    for job, left in ((clone, 1), (heir, 0)):
        succeeds("delete", job.id, "--home", home)
        assert len(list((home / "uploads").iterdir())) == left


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(schema := json.loads(succeeds("schema")))
    return jsonschema.Draft7Validator(schema)


def test_the_schema_takes_every_example_as_written_and_as_resolved(validator):
    for path in ROOT.glob("examples/**/*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
        validator.validate(load_spec(path).to_dict() if "matrix" not in path.read_text() else {})
    for name in set(agent_names()) - {"bc", "ppo_pse", "search", *NEED_THEIR_OWN_ENVS}:
        for env in ("procgen/maze", "atari/pong"):
            spec = {"env": env, "algorithm": name, "evaluation": {}}
            validator.validate(load_spec(spec).to_dict())


@pytest.mark.parametrize(
    "mistake",
    [
        {"stpes": 5},
        {"steps": "many"},
        {"steps": -1},
        {"kind": "trian"},
        {"algorithm": "pop"},
        {"algorithm": {"name": "ppo", "max_kl": 0.1}},
        {"algorithm": {"gamma": 2}},
        {"env": {"id": "procgen/maze", "mode": "simple"}},
        {"resources": {"device": "tpu"}},
        {"kind": "evaluate", "policy": "random", "steps": 5},
    ],
    ids=str,
)
def test_the_schema_and_the_loader_refuse_the_same_mistakes(validator, mistake):
    spec = {"env": "procgen/maze"} | mistake
    assert not validator.is_valid(spec) and not validator.is_valid({"jobs": {"one": spec}})
    with pytest.raises(SpecError):
        load_spec(spec)


def test_bash_completes_commands_and_job_ids(finished):
    script = """
        eval "$(_LEVELFLEET_COMPLETE=source_bash levelfleet)"
        COMP_WORDS=(levelfleet "$@") COMP_CWORD=$#
        _levelfleet_completion levelfleet && echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "LEVELFLEET_HOME": str(finished.home)}
    for words, expected in (
        (["rep"], "report"),
        (["video", finished.train.id[:8]], finished.train.id),
    ):
        found = subprocess.check_output(["bash", "-c", script, "-", *words], env=environment)
        assert found.decode().split() == [expected]


def test_every_public_name_can_be_imported_and_is_documented():
    manual = (ROOT / "docs/python.md").read_text()
    for name in levelfleet.__all__:
        assert getattr(levelfleet, name).__name__ == name and f"`{name}" in manual


def test_jobs_are_listed_offline_while_another_process_writes(tmp_path):
    lifecycle = Lifecycle(tmp_path, Settings())
    job = lifecycle.submit(load_spec({"env": "procgen/maze"}))
    with lifecycle.store.transaction():
        assert [status.id for status in list_jobs(tmp_path)] == [job]
