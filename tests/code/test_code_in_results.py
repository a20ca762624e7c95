"""Serial runs of users' code, and what can be done with their results once the file is gone."""

import json
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from levelfleet import BadInput, SpecError, load_policy, open_job, run_serial
from levelfleet.client.uploads import load_for_cluster
from levelfleet.spec.code import _records
from tests.cluster.helpers import LEVELFLEET
from tests.commands import refusal, succeeds
from tests.ideas import SOURCE, SPEC, versions_run, write_idea

FRAMES = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
TEST = {"kind": "evaluate", "env": SPEC["env"], "episodes": 2}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ran")
    home, spec = folder / "home", SPEC | {"evaluation": {"episodes": 2, "video": True}}
    one, two = (run_serial(write_idea(folder / "work", n, spec), home) for n in (1, 2))
    shutil.rmtree(folder / "work")
    return SimpleNamespace(home=home, one=one, two=two)


@pytest.fixture(autouse=True)
def no_snapshot_in_memory():
    """As in a new process, which has only what is stored."""
    _records.clear()


def test_jobs_in_one_process_each_run_and_keep_their_own_code(ran):
    for version, status in enumerate((ran.one, ran.two), start=1):
        job = open_job(status.id, ran.home)
        assert versions_run(job) == {version} and set(job.results()["length"]) == {2 + version}
        assert any(path.endswith(".mp4") for path in job.files())
        kept = zipfile.Path(job.path / "code.zip", "idea.py").read_text()
        assert kept == SOURCE.format(version=version)
        assert "levelfleet-example" in json.loads(job.read("versions.json"))
    assert "idea" not in sys.modules


def test_a_policy_file_runs_its_code_only_on_trust(ran, capsys):
    with pytest.raises(BadInput, match="trust_code=True"):
        load_policy(ran.one.policy)
    assert "imported" not in capsys.readouterr().out
    policies = [load_policy(status.policy, trust_code=True) for status in (ran.one, ran.two)]
    for version, policy in enumerate(policies, start=1):
        assert np.allclose(policy.logits(FRAMES)[:1], policy.logits(FRAMES[:1]), atol=1e-6)
        assert [b.item() for n, b in policy.named_buffers() if n.endswith("version")] == [version]
        assert len(json.loads(json.dumps(policy.metadata))["code"]["hash"]) == 64


def test_a_policy_that_only_trained_with_code_needs_no_trust(tmp_path, capsys):
    status = run_serial(write_idea(tmp_path, spec=SPEC | {"network": "mlp"}), tmp_path / "home")
    capsys.readouterr()
    assert load_policy(status.policy).act(FRAMES).shape == (3,)
    assert "imported" not in capsys.readouterr().out
    # So an evaluation may take the file as it is now.
    test = run_serial(
        write_idea(tmp_path, 4, TEST | {"code": "idea.py", "policy": status.id}), tmp_path / "home"
    )
    assert set(open_job(test.folder).results()["length"]) == {6}


def test_files_and_folders_need_trust_and_a_report_needs_no_code(ran, tmp_path, capsys):
    for source in (ran.one.policy, ran.one.folder):
        for command, out in (("video", tmp_path / "a.gif"), ("export", tmp_path / "a.onnx")):
            assert "--trust-code" in refusal(command, source, "--out", out) and not out.exists()
    succeeds("report", ran.one.folder, "--out", tmp_path / "report.html")
    succeeds("export", ran.one.folder, "--out", tmp_path / "copy.safetensors")
    assert "imported" not in "".join(capsys.readouterr())
    succeeds("video", tmp_path / "copy.safetensors", "--trust-code", "--out", tmp_path / "a.gif")
    succeeds("video", ran.one.id, "--home", ran.home, "--out", tmp_path / "b.gif")
    assert (tmp_path / "a.gif").read_bytes() == (tmp_path / "b.gif").read_bytes()


def test_an_evaluation_runs_its_policys_code_whatever_the_file_says_now(ran, tmp_path):
    def lengths(fields):
        status = run_serial(write_idea(tmp_path, 5, TEST | fields), ran.home)
        on_code = (warning for warning in status.warnings if warning.startswith("code:"))
        return set(open_job(status.folder).results()["length"]), " ".join(on_code)

    assert lengths({"policy": ran.one.id}) == ({3}, "")
    assert lengths({"policy": ran.two.policy, "trust_code": True}) == ({4}, "")
    found, warning = lengths({"policy": ran.one.id, "code": "idea.py"})
    assert found == {3} and "runs idea.py as when the policy was trained" in warning
    with pytest.raises(SpecError, match=r"policy: .* set trust_code: true"):
        lengths({"policy": ran.two.policy})


def test_a_resume_records_its_changes_without_what_trials_found(tmp_path):
    status = run_serial(write_idea(tmp_path), home := tmp_path / "home")
    changes = ("--set", "steps=256", "--set", "algorithm.losses={}")
    shown = succeeds("run", "--serial", "--resume", status.id, "--home", home, *changes)
    assert "idea:stamp" in shown and "probed" not in shown


def test_a_remote_jobs_code_is_imported_only_on_trust(ran, capsys):
    def load(**fields):
        foreign = open_job(ran.one.folder)  # as untrusted as one on a remote cluster
        return load_for_cluster(TEST | {"policy": ran.one.id} | fields, (), lambda _: foreign)

    with pytest.raises(SpecError, match=r"policy: .* set trust_code: true"):
        load()
    assert "imported" not in "".join(capsys.readouterr())
    assert "idea.py" in load(trust_code=True).code.record.snapshot.files


def test_prints_and_an_exceptions_line_are_kept(tmp_path):
    source = SOURCE.replace(
        "self.steps += 1", "print('stepping'); self.steps += 1 // (2 - self.steps) * 0 + 1"
    )
    line = source[: source.index("stepping")].count("\n") + 1
    with pytest.raises(ZeroDivisionError):
        run_serial(write_idea(tmp_path, source=source), tmp_path / "home")
    (folder,) = (tmp_path / "home/jobs").iterdir()
    assert open_job(folder).status().error.startswith(f"idea.py:{line} in step: ZeroDivisionError")
    assert "stepping" in succeeds("logs", folder.name, "--home", tmp_path / "home")


def test_a_breakpoint_opens_one_debugger(tmp_path):
    source = SOURCE.replace("nn.BatchNorm1d(width), ", "").replace(
        "self.version.fill_(VERSION)", "if self.training: breakpoint()"
    )
    spec = SPEC | {"resources": {"threads": 4, "micro_batch": 4}}
    command = [*LEVELFLEET, "run", "--serial", write_idea(tmp_path, 7, spec, source), "--json"]
    typed = "import threading\np VERSION, threading.current_thread().name\nquit\n"
    ran = subprocess.run(
        [*command, "--home", tmp_path / "home"], input=typed, text=True, capture_output=True
    )
    assert "(7, 'MainThread')" in ran.stderr and ran.stderr.count("forward()") == 1
    assert json.loads(ran.stdout)["state"] == "cancelled" and "Traceback" not in ran.stderr


def test_policies_import_their_own_modules_while_they_act_on_threads(tmp_path):
    lazy = "import late; time.sleep(0.001); self.version.fill_(late.VERSION)"
    source = "import time\n" + SOURCE.replace("self.version.fill_(VERSION)", lazy)
    policies = {}
    for version in (1, 2):
        (tmp_path / "late.py").write_text(f"VERSION = {version}")
        status = run_serial(write_idea(tmp_path, source=source), tmp_path / "home")
        policies[version] = load_policy(status.policy, trust_code=True)

    def versions_seen(policy):
        (buffer,) = (b for name, b in policy.named_buffers() if name.endswith("version"))
        return {(policy.act(FRAMES), buffer.item())[1] for _ in range(20)}

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(versions_seen, policies.values())) == [{1}, {2}]


def test_init_from_takes_weights_and_none_of_the_old_code(ran, tmp_path, capsys):
    status = run_serial(write_idea(tmp_path, 3, SPEC | {"init_from": ran.one.id}), ran.home)
    assert versions_run(open_job(status.folder)) == {3}
    assert "version 1" not in "".join(capsys.readouterr())
