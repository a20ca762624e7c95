"""No command destroys a file that the user did not name, and no folder holds two jobs."""

import json
import shutil
from pathlib import Path

import pytest

from levelfleet import BadInput, load_policy, open_job, run_serial
from tests.commands import refusal, succeeds

POLE = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}


@pytest.fixture
def home(finished, tmp_path, monkeypatch):
    """The commands' home. They run in an empty folder."""
    monkeypatch.setenv("LEVELFLEET_HOME", str(shutil.copytree(finished.home, tmp_path / "home")))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["spec.json", "summary.json", "policy.safetensors", "status.json"])
def test_a_file_of_the_user_stops_a_download_before_it_writes(finished, home, name):
    Path(name).write_text("mine")
    assert name in refusal("download", finished.train.id, "--out", ".")
    assert contents() == {Path(name): b"mine"}


@pytest.mark.parametrize(
    ("first", "second"), [((), ()), (("--level", 1), ()), ((), ("--level", 1))]
)
def test_a_folder_never_holds_two_jobs(finished, home, first, second):
    jobs = (finished.train.id, finished.experts.id)[:: -1 if first else 1]
    succeeds("download", jobs[0], "--out", "d", *first)
    before = contents()
    assert f"holds job {jobs[0]}" in refusal("download", jobs[1], "--out", "d", *second)
    assert contents() == before


def test_a_level_does_not_go_into_a_plain_copy_of_another_job(finished, home):
    shutil.copytree(finished.train.folder, "d")
    assert "spec.json" in refusal("download", finished.experts.id, "--out", "d", "--level", 1)


def test_a_second_download_updates_its_own_files_and_no_others(finished, home):
    job, source = finished.train.id, home / "jobs" / finished.train.id
    Path("notes.txt").write_text("mine")
    succeeds("download", job, "--out", ".", "--checkpoints")
    checkpoints = contents("checkpoints")
    (source / "metrics.jsonl").write_text('{"steps": 1}\n')
    (source / "summary.json").unlink()
    shutil.rmtree(source / "checkpoints")
    succeeds("download", job, "--out", ".", "--checkpoints")
    assert Path("metrics.jsonl").read_text() == '{"steps": 1}\n'
    assert not Path("summary.json").exists() and Path("notes.txt").read_text() == "mine"
    assert checkpoints and contents("checkpoints") == checkpoints
    assert open_job(".").status().id == job

    Path("spec.json").write_text("edited")
    assert "spec.json" in refusal("download", job, "--out", ".")
    assert Path("spec.json").read_text() == "edited"


def test_a_pipeline_can_be_downloaded_twice(home):
    job = run_serial(POLE | {"matrix": {"seed": [0, 1]}}, home)
    first, second = (json.loads(succeeds("download", job.id, "--json"))["files"] for _ in range(2))
    assert first == second
    assert {Path(path).parent.name for path in first if "policy" in Path(path).name} == {
        member.id for member in job.jobs
    }


@pytest.mark.parametrize("harm", [lambda d: d[:-9], lambda d: b"", lambda d: d[:-4] + b"flip"])
def test_a_damaged_policy_is_named_and_never_replaces_a_good_copy(finished, home, harm):
    job, policy = finished.train.id, home / "jobs" / finished.train.id / "policy.safetensors"
    succeeds("download", job, "--out", "old")
    policy.write_bytes(harm(policy.read_bytes()))
    for out in ("old", "new"):
        assert f"policy.safetensors of job {job} is" in refusal("download", job, "--out", out)
    for verb in ("download", "export"):
        error = refusal(verb, job, "-o", "old/policy.safetensors")
        assert f"the policy of job {job} is" in error or f"{job} has no policy" in error
    assert load_policy("old/policy.safetensors").metadata["steps"] == finished.train.steps
    assert Path("new/summary.json").exists() and not Path("new/policy.safetensors").exists()


@pytest.mark.parametrize("verb", ["download", "export"])
def test_a_policy_replaces_a_policy_but_not_a_recording(finished, home, verb):
    demos = Path(shutil.copy(min(Path(finished.replays.replays).iterdir()), "demos.safetensors"))
    recorded = demos.read_bytes()
    assert "other than a policy" in refusal(verb, finished.train.id, "--out", demos)
    assert contents() == {demos: recorded}
    for level in (0, 1):
        succeeds(verb, finished.experts.id, "--level", level, "--out", "p.safetensors")
    assert (
        Path("p.safetensors").read_bytes() == Path(finished.experts.experts[1].policy).read_bytes()
    )


def test_nothing_replaces_the_files_of_a_stored_job(finished, home):
    folder, before = home / "jobs" / finished.train.id, contents(home / "jobs")
    for arguments, out in (
        (("download", finished.train.id), folder),
        (("download", finished.experts.id, "--level", 0), folder / "policy.safetensors"),
        (("export", finished.experts.id), folder / "policy.safetensors"),
        (("export", finished.replays.id), folder / "episodes.parquet"),
        (("report", finished.train.id), folder / "episodes.csv"),
        (("schema",), folder / "spec.json"),
    ):
        assert "belongs to a job" in refusal(*arguments, "--out", out)
    assert contents(home / "jobs") == before


def test_a_file_that_the_user_did_not_name_is_not_replaced(finished, home):
    names = {"report": "report.html", "video": "video.mp4", "export": "policy.onnx"}
    for verb, name in names.items():
        Path(name).write_text("mine")
        assert f"{name} exists" in refusal(verb, finished.train.id)
    Path("replays.parquet").write_text("mine")
    with pytest.raises(BadInput, match=r"replays\.parquet exists"):
        open_job(finished.replays.id).export(".")
    assert set(contents().values()) == {b"mine"}
    succeeds("report", finished.train.id, "--out", "report.html")
    assert finished.train.id in Path("report.html").read_text()
