"""The files by which a container shows its health, and keeps Ray's logs."""

import subprocess
import sys

from levelfleet.cluster import health, ray_logs
from levelfleet.core.errors import ClusterError


def test_the_health_file_comes_back_only_after_a_check_that_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("LEVELFLEET_HEALTH_FILE", str(path := tmp_path / "healthy"))
    monkeypatch.setattr(health, "_RETRY_SECONDS", -1)
    answers = [False, True, False]

    def check():
        if not answers.pop(0):
            raise ClusterError("it does not answer")

    file = health.HealthFile(check)
    file.renew()
    assert not path.exists()
    for _ in range(3):
        file.renew()
    path.unlink()
    file.renew()
    assert not path.exists() and not answers


def test_old_logs_make_way_but_never_a_running_nodes_or_other_files(tmp_path):
    running = ray_logs.claim_folder(tmp_path, "00-running")
    (notes := tmp_path / "0-notes").mkdir()
    claim = "import sys, pathlib, levelfleet.cluster.ray_logs as logs\n"
    claim += "for n in range(10, 40): logs.claim_folder(pathlib.Path(sys.argv[1]), f'{n}')"
    subprocess.run([sys.executable, "-c", claim, tmp_path], check=True)
    new = ray_logs.claim_folder(tmp_path, "new")
    ended = set(tmp_path.iterdir()) - {running, notes, new}
    assert running.exists() and notes.exists()
    assert {int(path.name.split("-")[2]) for path in ended} == set(range(40 - ray_logs.KEPT, 40))
