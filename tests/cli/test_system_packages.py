"""`scripts/install-system.sh`, on stand-ins that act as Debian's packages and init systems do."""

import shutil
import subprocess

import pytest

from tests.cluster.helpers import ROOT

STAND_INS = {
    "id": "echo 0",
    "ldconfig": "echo libGL.so.1 libglib-2.0.so.0",
    "dpkg-query": "exit 1",
    "apt-get": """
        [ "$1" = install ] || exit 0
        for p in redis-server prometheus; do
          [[ " $* " = *" $p "* ]] || continue
          touch $p.installed $p.enabled
          [ -e $p.masked ] || touch $p.running $p.has-run
        done
        [ ! -e fail ]""",
    "systemctl": """
        case $2 in
          mask) touch $3.masked ;;
          unmask) rm $3.masked ;;
          disable) [ -e $3.masked ] || rm $3.enabled ;;
        esac""",
    "update-rc.d": '[ "$2" = disable ] && rm $1.enabled',
    "service": '[ "$2" = stop ] && rm -f $1.running',
}


def install(folder, stand_ins):
    """The state that it leaves the machine in."""
    (tools := folder / "bin").mkdir()
    for name in ("bash", "env", "grep", "rm", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    for name, code in stand_ins.items():
        (tools / name).write_text(f"#!{shutil.which('bash')}\n{code}\n")
        (tools / name).chmod(0o755)
    script = ROOT / "scripts/install-system.sh"
    done = subprocess.run([script, "prometheus", "xvfb"], cwd=folder, env={"PATH": str(tools)})
    assert bool(done.returncode) == (folder / "fail").exists()
    return {path.name for path in folder.glob("*.*")}


def test_under_systemd_no_server_ever_runs(tmp_path):
    assert install(tmp_path, STAND_INS) == {"redis-server.installed", "prometheus.installed"}


def test_without_systemd_no_server_is_left_running(tmp_path):
    left = install(tmp_path, {name: c for name, c in STAND_INS.items() if name != "systemctl"})
    assert {name.partition(".")[2] for name in left} == {"installed", "has-run"}


@pytest.mark.parametrize("service", ["redis-server", "prometheus"])
def test_a_failed_install_leaves_nothing_that_can_start(tmp_path, service):
    (tmp_path / "fail").touch()
    left = install(tmp_path, STAND_INS)
    assert f"{service}.masked" in left and f"{service}.has-run" not in left


def test_the_users_own_redis_is_left_alone(tmp_path):
    theirs = {"redis-server.running", "redis-server.enabled"}
    for name in theirs:
        (tmp_path / name).touch()
    assert install(tmp_path, STAND_INS | {"redis-server": ""}) == theirs | {"prometheus.installed"}
