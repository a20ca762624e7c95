"""A download becomes a whole job of another home, or nothing; and its code waits for trust."""

import json
import os
import shutil
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pygame
import pytest

from levelfleet import BadInput, fork_job, import_job, load_policy, open_job, run_serial
from levelfleet.client import drawing
from levelfleet.client.serial import SerialRunner
from levelfleet.coordinator.delivery import Delivery
from levelfleet.coordinator.mirrors import Mirrors
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.formats.tensors import TensorFormat
from levelfleet.core.versions import build_of
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.store.home import Home
from tests.commands import attempt, refusal, succeeds
from tests.helpers import assert_same_arrays
from tests.ideas import SOURCE, SPEC, UPDATE, versions_run, write_idea
from tests.jobs.test_forks import ENV, PLAIN, PPO, SCORED, contents, policy, run, weights_in

STUDY = {
    "name": "study",
    "jobs": {
        "experts": PLAIN | {"kind": "experts", "algorithm": PPO | {"name": "ppo"}, "steps": 16},
        "first": PLAIN | {"env": ENV | {"levels": [7]}, "steps": 16},
        "replays": {"kind": "replays", "env": ENV | {"levels": [9]}, "policy": "$first"},
        "agent": SCORED
        | {"algorithm": PPO | {"bc": {"replays": "$replays"}}, "init_from": "$first"},
        "test": {"kind": "evaluate", "env": ENV | {"levels": "20-21"}, "policy": "$agent"},
        "table": {"kind": "compare", "evaluations": "$test"},
    },
}
for key, job in STUDY["jobs"].items():
    STUDY["jobs"][key] = job | {"name": key}
OF_ITS_HOME = ("folder", "policy", "replays", "solution", "imported_from", "jobs", "experts")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    home = tmp_path_factory.mktemp("source")
    assert run_serial(STUDY, home).state == "succeeded"
    return home


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def download(source, tmp_path):
    def download(name, checkpoints=True):
        open_job(name, source).download(tmp_path / name, checkpoints=checkpoints)
        return tmp_path / name

    return download


@contextmanager
def runner_in(home):
    with SerialRunner.open(Home(home)) as runner:
        yield runner


def resumed(home, job_id, changes=None):
    with runner_in(home) as runner:
        runner.resume(job_id, changes or {})
        return run(runner, job_id)


def portable(job):
    fields = job.to_dict()
    return [
        {key: value for key, value in each.items() if key not in OF_ITS_HOME}
        for each in (fields, *fields.get("experts", ()))
    ]


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def as_released(folder):
    """The first release wrote no receipts."""
    (folder / ".levelfleet-download").unlink()
    return folder


def test_a_pipeline_arrives_as_it_was_and_can_be_compared(source, download, home):
    job_id = succeeds("import", download("study"), "--home", home).strip()
    theirs = open_job("study", source).status()
    assert job_id == theirs.id and not any(home.glob("incoming/*"))
    for each in (theirs, *theirs.jobs):
        ours = open_job(each.id, home).status()
        assert portable(ours) == portable(open_job(each.id, source).status())
        assert ours.imported_from == each.folder and not ours.untrusted
    assert succeeds("compare", "test", "--home", home) == succeeds(
        "compare", "test", "--home", source
    )
    table = run_serial({"kind": "compare", "evaluations": "test"}, home)
    assert table.comparison == theirs.jobs[-1].comparison


@pytest.mark.parametrize("name", ["agent", "study"])
def test_an_imported_job_resumes_and_forks_as_in_its_first_home(source, download, home, name):
    """Alone, it brings its replays along, and the levels of the jobs that it left behind."""
    import_job(download(name), home=home)
    theirs = open_job("agent", source).status()
    assert policy(resumed_fork(home, "agent@32")) == policy(theirs)

    first = shutil.copytree(source, home.with_name("first"))
    ours, theirs = (resumed(each, theirs.id, {"steps": 112}) for each in (home, first))
    assert policy(ours) == policy(theirs) and ours.scores == theirs.scores
    assert load_policy(ours.policy).metadata["trained_levels"] == {"procgen/maze": "0-2,7,9"}
    test = {"kind": "evaluate", "env": ENV | {"levels": [7]}, "policy": "agent", "held_out": True}
    with pytest.raises(BadInput, match="levels 7-7 are trained on"):
        run_serial(test, home)


def test_an_imported_job_logs_to_wandb_only_where_its_new_owner_says(home, tmp_path, monkeypatch):
    def start(mirrors, job_id):
        spec = json.loads((mirrors._home / "jobs" / job_id / "spec.json").read_text())
        sent.add((spec["wandb"]["entity"], spec["wandb"]["project"]))

    sent = set()
    monkeypatch.setattr(Mirrors, "start", start)
    logged = PLAIN | {"steps": 16, "milestones": [], "wandb": {"entity": "them", "project": "p"}}
    search = {"kind": "tune", "search": {"algorithm.entropy": [0, 0.1]}, "trials": 1, "checks": 1}
    jobs = {
        "search": logged | search | {"name": "search", "validation": {"levels": [5]}},
        "tuned": logged | {"name": "tuned", "tuned_by": "$search"},
    }
    study = run_serial({"jobs": jobs}, tmp_path / "theirs")
    open_job(study.id, tmp_path / "theirs").download(tmp_path / "copy", checkpoints=True)
    assert sent == {("them", "p")}
    sent.clear()

    said = attempt("import", tmp_path / "copy", "--home", home).err
    assert "wandb: the import turned it off" in said
    search, tuned = open_job(study.id, home).status().jobs
    assert "them" not in Path(search.best_spec).read_text()
    resumed_fork(home, "tuned", {"steps": 32})
    resumed(home, tuned.id, {"steps": 32})
    assert "them" not in Path(resumed(home, search.id, {"trials": 2}).best_spec).read_text()
    assert not sent
    resumed(home, tuned.id, {"steps": 48, "wandb.project": "mine"})
    assert sent == {(None, "mine")}


def resumed_fork(home, source, changes=None):
    job = fork_job(source, changes, home=home)
    with runner_in(home) as runner:
        return run(runner, job.id)


def test_imported_experts_resume(source, download, home):
    job = import_job(download("experts"), home=home)
    first = shutil.copytree(source, home.with_name("first"))
    ours, theirs = (resumed(each, job.id, {"steps": 32}) for each in (home, first))
    assert ours.steps == theirs.steps == 96
    for pair in zip(ours.experts, theirs.experts, strict=True):
        assert_same_arrays(*(weights_in(expert.policy) for expert in pair))


def test_without_checkpoints_it_never_starts_over(download, home):
    job = import_job(download("agent", checkpoints=False), home=home)
    before = contents(job.path)
    with pytest.raises(BadInput, match=r"checkpoints are missing.* made with --checkpoints"):
        resumed(home, job.id, {"steps": 112})
    with pytest.raises(BadInput, match=f"only a policy.* init_from: {job.id}@32"):
        fork_job("agent@32", home=home)
    assert contents(job.path) == before
    assert run_serial(PLAIN | {"init_from": "agent@32"}, home).state == "succeeded"


def test_a_pipeline_that_was_under_way_is_finished_under_new_ids(source, home, tmp_path):
    def stop(status):
        reached.append(status.steps)

    reached = [0]
    with runner_in(home) as runner:
        job = runner.run(runner.submit(STUDY), stop, lambda: reached[-1] >= 48 + 16 + 48)
    assert [each.state for each in job.jobs][-3:] == ["queued"] * 3 and job.jobs[3].steps
    open_job(job.id, home).download(tmp_path / "copy", checkpoints=True)
    assert "in this home already; give --new-id" in refusal(
        "import", tmp_path / "copy", "--home", home
    )

    copy = import_job(tmp_path / "copy", new_id=True, home=home).status()
    assert copy.state == "cancelled" and not {j.id for j in copy.jobs} & {j.id for j in job.jobs}
    ended, whole = resumed(home, copy.id), open_job("study", source).status()
    assert [each.scores for each in ended.jobs] == [each.scores for each in whole.jobs]
    assert ended.jobs[-1].comparison == whole.jobs[-1].comparison
    assert open_job(job.id, home).status() == job


def test_a_job_that_was_deleted_comes_back(source, download, home):
    folder = download("study")
    job = import_job(folder, home=home).status()
    succeeds("delete", job.id, "--home", home)
    assert import_job(folder, home=home).status() == job


def test_a_download_of_the_first_release_resumes_and_forks(home):
    job = import_job(Path(__file__).parents[1] / "data/download-1", home=home).status()
    assert [each.state for each in job.jobs] == ["succeeded"] * 5 and job.jobs[-1].comparison
    assert "IQM" in succeeds("compare", job.jobs[3].id, "--home", home)
    experts, _, agent = job.jobs[:3]
    if load_policy(agent.policy).metadata["env_build"] != build_of(ProcgenSpec.libraries):
        pytest.skip("its checkpoints are from Procgen's other build")
    fork = resumed_fork(home, f"{agent.id}@8")
    assert [score.steps for score in fork.scores] == [8, 8, 16, 16, 24, 24]
    for name, array in weights_in(agent.policy).items():  # another CPU may round otherwise
        assert weights_in(fork.policy)[name] == pytest.approx(array, abs=2e-3)
    assert resumed(home, agent.id, {"steps": 32}).scores[:6] == agent.scores
    assert resumed(home, experts.id, {"steps": 16}).steps == 16


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def link(path):
    path.symlink_to(path.rename(path.parents[1] / "elsewhere"))


def newer(path):
    path.write_bytes(TensorFormat("checkpoint", 2).dumps({}, {}))


def changing(**fields):
    return lambda path: edit(path, lambda document: document.get("job", document).update(fields))


CHECKPOINT = "checkpoints/step-000000000032.safetensors"


@pytest.mark.parametrize(
    ("has_receipts", "name", "harm", "message"),
    [
        (True, "metrics.jsonl", cut, "metrics.jsonl has changed since it was downloaded"),
        (True, "metrics.jsonl", Path.unlink, "metrics.jsonl is missing"),
        (True, "policy.safetensors", link, "is a link"),
        (True, "checkpoints", link, "is a link"),
        (False, "checkpoints", link, "is a link"),
        (False, "pipe", os.mkfifo, "no plain file"),
        (False, CHECKPOINT, cut, "step-000000000032.safetensors .* not a whole"),
        (False, CHECKPOINT, newer, "upgrade Levelfleet"),
        (False, "policy.safetensors", Path.unlink, "lacks its policy.safetensors"),
        (False, "episodes.parquet", cut, "episodes.parquet is damaged"),
        (False, "summary.json", cut, "summary.json"),
        (False, "status.json", Path.unlink, "has no status.json"),
        (False, "status.json", changing(id="../up"), "no path of a job's file"),
        (False, "status.json", changing(kind="experts"), "not that of the job"),
        (False, "spec.json", changing(steps="many"), "spec.json .* steps: "),
        (False, "changes.json", lambda path: path.write_text("[]"), "changes.json .* damaged"),
    ],
)
def test_a_faulty_download_is_refused_and_leaves_nothing(
    download, home, has_receipts, name, harm, message
):
    folder = download("agent")
    harm((folder if has_receipts else as_released(folder)) / name)
    with pytest.raises(BadInput, match=message):
        import_job(folder, home=home)
    assert not [*home.glob("jobs/*"), *home.glob("incoming/*")]
    with runner_in(home) as runner:
        assert not runner.lifecycle.store.jobs("1")


def test_a_pipeline_comes_whole_or_not_at_all(source, download, home):
    folder, last = download("study"), open_job("test", source).id
    cut(as_released(folder / last) / "episodes.parquet")
    with pytest.raises(BadInput, match=r"episodes\.parquet is damaged"):
        import_job(folder, home=home)
    shutil.rmtree(folder / last)
    with pytest.raises(BadInput, match=f"lacks its job {last}"):
        import_job(folder, home=home)
    assert (
        not list(home.glob("jobs/*"))
        and json.loads(succeeds("jobs", "--json", "--home", home)) == []
    )


@pytest.mark.parametrize("path", ["../x", "/x", "a//b", "", "a/./b", "a\0", "x" * 300])
def test_a_home_takes_no_path_outside_a_jobs_folder(home, path):
    with closing(Delivery(home)) as delivery, pytest.raises(BadInput, match="no path"):
        delivery.add("j0123456789", path, b"")


TELLS = "\nPath(os.environ['IMPORTED']).touch()\n"


@pytest.fixture
def sign(tmp_path, monkeypatch):
    """A file that the job's code makes when it is imported."""
    monkeypatch.setenv("IMPORTED", str(path := tmp_path / "imported"))
    return path


def with_a_snapshot(tmp_path, spec):
    job = run_serial(write_idea(tmp_path / "idea", 1, spec, SOURCE + TELLS), tmp_path / "first")
    open_job(job.id, tmp_path / "first").download(tmp_path / "copy", checkpoints=True)
    return tmp_path / "copy"


def with_an_installed_module(tmp_path, spec):
    """Its spec names a module of this machine, and brings no code."""
    folder = as_released(with_a_snapshot(tmp_path, spec))
    edit(folder / "spec.json", lambda spec: spec.pop("code"))
    for path in [folder / "policy.safetensors", *folder.glob("milestones/*")]:
        header, weights = POLICY_FORMAT.loads(path.read_bytes())
        del header["code"]
        path.write_bytes(POLICY_FORMAT.dumps(header, weights))
    return folder


@pytest.mark.parametrize("make", [with_a_snapshot, with_an_installed_module])
def test_no_route_runs_its_code_before_it_is_trusted(make, home, tmp_path, sign, monkeypatch):
    folder = make(tmp_path, SPEC | {"milestones": [UPDATE], "evaluation": {"sample": 2}})
    sign.unlink()
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")
    monkeypatch.syspath_prepend(tmp_path / "idea")
    outcome, at = attempt("import", folder, "--home", home), ("--home", home)
    job_id = outcome.out.strip()
    assert f"levelfleet trust {job_id}" in outcome.err
    job = open_job(job_id, home)
    assert job.status().untrusted and "not trusted" in succeeds("status", job_id, *at)

    test = {"kind": "evaluate", "env": "gym/CartPole-v1", "policy": job_id, "episodes": 1}
    for route in (
        lambda: resumed(home, job_id, {"steps": 3 * UPDATE}),
        lambda: fork_job(job_id, home=home),
        lambda: run_serial(test, home),
        lambda: run_serial(test | {"kind": "replays", "policy": f"{job_id}@{UPDATE}"}, home),
        lambda: run_serial({"jobs": {"test": test}}, home),
        lambda: job.video(tmp_path / "video.mp4"),
        lambda: job.export(tmp_path / "policy.onnx"),
        lambda: drawing._draw("video", str(job.path), 0),
    ):
        with pytest.raises(BadInput, match="if you trust it"):
            route()
    for command in ("video", "export", "play"):
        out = (
            ()
            if command == "play"
            else ("--out", tmp_path / f"x.{'mp4' if command == 'video' else 'onnx'}")
        )
        assert "if you trust it" in refusal(command, job_id, *out, *at)
    with suppress(BadInput):
        drawing._draw("frame", str(job.path), 0)
    with pytest.raises(BadInput, match=r"init_from: .* has network"):
        run_serial({"env": "gym/CartPole-v1", "init_from": job_id}, home)
    succeeds("report", job_id, "--out", tmp_path / "report.html", *at)
    assert run_serial({"kind": "compare", "evaluations": job_id}, home).state == "succeeded"
    assert "IQM" in succeeds("compare", job_id, *at) and not sign.exists()

    succeeds("trust", job_id, *at)
    assert not job.status().untrusted
    resumed(home, job_id, {"steps": 3 * UPDATE})
    assert sign.exists() and versions_run(job) == {1}
    sys.modules.pop("idea", None)


def test_code_is_found_in_a_policy_too_and_a_folder_cannot_vouch_for_itself(
    download, home, tmp_path, sign
):
    coded = with_a_snapshot(tmp_path, SPEC)
    plain = as_released(download("experts"))
    shutil.copy(coded / "policy.safetensors", plain / "levels/0")
    job = import_job(plain, home=home)
    assert job.status().untrusted
    spec = STUDY["jobs"]["experts"] | {"reuse": job.id}
    with pytest.raises(BadInput, match=f"reuse: .*levelfleet trust {job.id}"):
        run_serial(spec, home)

    test = as_released(download("test"))
    edit(test / "spec.json", lambda spec: spec.update(trust_code=True))
    assert import_job(test, home=home).status().untrusted

    trusted = import_job(coded, trust_code=True, home=home)
    assert trusted.is_trusted and not trusted.status().untrusted
    trusted.download(tmp_path / "again")
    assert import_job(tmp_path / "again", home=tmp_path / "third").status().untrusted
