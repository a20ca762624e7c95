"""An env family is added from outside the package, and a family's spec needs no simulator."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import av
import numpy as np
import pytest

from benchmarks.common import plug_ins
from levelfleet import JobFolder, SpecError, catalogue, gymnasium_env, load_policy, run_serial
from levelfleet.client.comparing import compare_jobs
from levelfleet.spec.envs import resolve_env
from tests.plugin import toy_family

JOB = {
    "env": {"id": "toy/corridor", "levels": "0-9"},
    "algorithm": {"name": "ppo", "envs": 8, "rollout": 16, "minibatches": 2, "learning_rate": 5e-3},
    "steps": 2048,
    "evaluation": {"sample": 6, "greedy": True, "video": True},
}


@pytest.fixture
def toy():
    with plug_ins(toy_family.ENTRY_POINTS):
        yield


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with plug_ins(toy_family.ENTRY_POINTS):
        return run_serial(JOB, tmp_path_factory.mktemp("home"))


def test_ppo_learns_it_and_is_scored_on_held_out_levels(job):
    scores = {score.split: score for score in job.scores}
    assert (scores["train"].episodes, scores["held_out"].episodes) == (6, 6)
    assert all((s.mean, s.normalised, s.completed) == (10, 1, 1) for s in job.scores)
    assert not job.warnings


def test_the_versions_of_its_libraries_are_recorded(job):
    versions = json.loads(Path(job.folder, "versions.json").read_text())
    assert versions["xxhash"] == metadata.version("xxhash")


def test_a_family_that_lacks_its_simulator_is_refused_and_spoils_no_hint(toy, monkeypatch):
    monkeypatch.delattr(toy_family.ToySpec, "simulator")
    with pytest.raises(SpecError, match="the env family toy must give simulator"):
        resolve_env("toy/corridor")
    with pytest.raises(SpecError, match="did you mean 'procgen/maze'"):
        resolve_env("maze")


def test_it_is_filmed_as_it_draws_itself(job):
    with av.open(str(min(Path(job.folder, "videos").iterdir()))) as video:
        first = next(video.decode(video=0)).to_ndarray(format="rgb24")
    height, width = first.shape[:2]
    np.testing.assert_allclose(first[height // 2, width // 2], (255, 0, 0), atol=8)


def test_it_is_listed_and_checked_like_our_own(toy):
    (entry,) = (entry for entry in catalogue()["envs"] if entry.name == "toy")
    assert (entry.summary, entry.ids) == ("Corridors with a prize at one end.", ["toy/corridor"])
    assert entry.options["reach"] == 3
    with pytest.raises(SpecError, match="did you mean 'toy/corridor'"):
        resolve_env("corridor")
    with pytest.raises(SpecError, match=r"env\.reech: unknown key; did you mean 'reach'"):
        resolve_env({"id": "toy/corridor", "reech": 2})


@pytest.mark.parametrize("level", [1000, 1001])
def test_a_loaded_policy_plays_it(job, toy, level):
    policy, env = load_policy(job.policy), gymnasium_env("toy/corridor", levels=[level])
    frame, _ = env.reset()
    for _ in range(3):
        frame, reward, terminated, _, info = env.step(policy.act(frame[None], greedy=True)[0])
    assert (reward, terminated, info["completed"]) == (10, True, True)


def test_its_policy_and_scores_are_read_without_the_plug_in(job):
    with pytest.raises(SpecError, match="unknown family 'toy'"):
        resolve_env("toy/corridor")
    assert load_policy(job.policy).act(np.float32([[-1, 0], [1, 0]]), True).tolist() == [0, 1]
    (method,) = compare_jobs([(None, JobFolder(job.folder))], None, "calibrated").methods
    assert method.returns["toy/corridor"].value == 10 and method.optimality_gap is None


def test_a_client_resolves_specs_without_numpy_or_any_simulator():
    program = """
import json, sys
sys.modules.update(dict.fromkeys("numpy torch procgen ale_py gymnasium minigrid".split()))
from levelfleet import load_spec
envs = "procgen/maze", {"id": "ALE/Pong-v5", "mode": 99}
print(json.dumps([load_spec({"env": env}).env.id for env in envs]))
"""
    resolved = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert resolved == ["procgen/maze", "atari/pong"]
