"""A copy of a home cannot reach the original or its cluster, and reading a home changes nothing."""

import json
import shutil
import subprocess

import pytest

from levelfleet import BadInput, Client, ClusterError, open_job, run_serial
from levelfleet.client.serial import SerialRunner
from levelfleet.cluster.programs import scratch_folder
from levelfleet.store.home import ClusterInfo, Home
from tests.cluster.helpers import ROOT
from tests.commands import succeeds

POLE = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}


def copy_of(home, flags):
    subprocess.run(["cp", flags, home.path, home.path.with_name("copy")], check=True)
    return Home(home.path.with_name("copy"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_start_removes_its_own_homes_old_scratch_folder_and_not_the_originals(tmp_path):
    home = Home(tmp_path / "home")
    with scratch_folder() as first, scratch_folder() as second, scratch_folder() as third:
        with home.owned():
            home.replace_scratch(first)
            with (copy := copy_of(home, "-a")).owned():
                copy.replace_scratch(second)
        assert first.exists() and (copy.path / "scratch").readlink() == second
        with (moved := Home(home.path.rename(tmp_path / "moved"))).owned():
            moved.replace_scratch(third)
        assert not first.exists() and second.exists()


@pytest.mark.parametrize("flags", ["-a", "-al"])
def test_commands_in_a_copy_do_not_find_the_originals_cluster(tmp_path, flags):
    with (home := Home(tmp_path / "home")).owned():
        home.announce(info := ClusterInfo("127.0.0.1:1", ""))
        with pytest.raises(ClusterError, match="no cluster is running"):
            Client(home=copy_of(home, flags).path)
        assert home.cluster() == info


@pytest.mark.parametrize("flags", ["-a", "-al"])
def test_work_in_a_copy_leaves_the_original_as_it_was(tmp_path, flags):
    job = run_serial(POLE, (home := Home(tmp_path / "home")).path)
    before, copy = contents(home.path), copy_of(home, flags)
    with SerialRunner.open(copy) as runner:
        runner.resume(job.id, {"steps": 32})
        assert runner.run(job.id, lambda status: None).steps == 32
    succeeds("delete", job.id, "--home", copy.path)
    assert contents(home.path) == before


def test_a_home_of_an_older_release_is_read_without_being_changed(tmp_path):
    home = shutil.copytree(ROOT / "tests/data/home-store-3-procgen", tmp_path / "a home?#%")
    before = contents(home)
    job, *_ = json.loads(succeeds("jobs", "--offline", "--json", "--home", home))
    assert open_job(job["id"], home).status().steps == 16
    assert contents(home) == before


def test_a_serial_run_is_not_called_a_cluster(tmp_path):
    with Home(tmp_path).owned(), pytest.raises(BadInput, match="another run is using"):
        run_serial(POLE, tmp_path)
