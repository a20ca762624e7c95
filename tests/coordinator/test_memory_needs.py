"""A job that cannot fit is refused at once, and one that fits is not."""

import json
import resource
import subprocess
import sys
from dataclasses import replace

import pytest

from levelfleet import SpecError, load_spec, run_serial
from levelfleet.coordinator.scheduling.memory_needs import check_fits_here, needs_of
from levelfleet.core import memory_limits
from levelfleet.core.memory_limits import MemoryLimits
from levelfleet.spec.agents import agent_names
from tests.cluster.helpers import write_spec
from tests.commands import attempt
from tests.fleet import Cluster, node

HUGE = {
    "network": {
        "env": {"id": "procgen/maze", "frame_stack": 16},
        "network": {"name": "mlp", "hidden": 4096, "layers": 8},
    },
    "algorithm.rollout": {"env": "procgen/maze", "algorithm": {"envs": 4096, "rollout": 1024}},
    "algorithm.capacity": {"env": "gym/CartPole-v1", "algorithm": {"name": "dqn", "capacity": 1e9}},
}
LAPTOP = MemoryLimits(16e9)


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    """Its cap is that of a group above our own."""
    (own := tmp_path / "groups/jobs/ours").mkdir(parents=True)
    (own / "memory.max").write_text("max\n")
    (own.parent / "memory.max").write_text("4000000000\n")
    (tmp_path / "cgroup").write_text("0::/jobs/ours\n")
    monkeypatch.setattr(memory_limits, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(memory_limits, "_OWN_GROUPS", tmp_path / "cgroup")


@pytest.mark.parametrize("field", HUGE)
def test_a_job_that_cannot_fit_is_refused_before_anything_starts(tmp_path, laptop, field):
    path, home = write_spec(tmp_path, HUGE[field]), tmp_path / "home"
    outcome = attempt("run", path, "--home", home)
    assert outcome.status == 2 and not home.exists()
    assert f"{field}: the job needs at least" in outcome.err and "has 4.0 GB" in outcome.err
    with pytest.raises(SpecError, match=f"{field}: the job needs"):
        run_serial(HUGE[field], home)
    validated = attempt("validate", path, "--json")
    assert "would be refused here" in validated.err and json.loads(validated.out)["kind"] == "train"


def test_validate_states_the_need(tmp_path):
    outcome = attempt("validate", write_spec(tmp_path, {"env": "procgen/maze"}))
    assert outcome.err.startswith("the job needs at least 0.7 GB of memory")


def test_a_real_cap_on_the_process_is_heeded(tmp_path):
    spec = {"env": "procgen/maze", "algorithm": {"envs": 512, "rollout": 1024}}
    done = subprocess.run(
        [sys.executable, "-m", "levelfleet", "run", write_spec(tmp_path, spec), "--home", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "algorithm.rollout: the job needs at least" in done.stderr


@pytest.mark.parametrize("env", ["procgen/maze", "atari/pong"])
def test_every_preset_fits_a_laptop(env):
    needs_sources = {"bc", "search"}
    for name in set(agent_names("")) - needs_sources:
        try:
            spec = load_spec({"env": env, "algorithm": name})
        except SpecError:
            continue
        check_fits_here(spec, LAPTOP)
        assert sum(need.on_one_host for need in needs_of(spec)) < 4e9, name


def test_a_cluster_judges_each_role_by_its_own_nodes(tmp_path):
    def admit(spec, *sizes):
        limits = (MemoryLimits.of_resources(MemoryLimits(size).as_resources()) for size in sizes)
        nodes = node("one", "learner"), node("two", "actor"), node("three", "actor")
        scheduler.pool.set_nodes(
            [replace(n, limits=each) for n, each in zip(nodes, limits, strict=False)]
        )
        return scheduler.admit(load_spec(spec))

    scheduler, rollouts = Cluster(tmp_path).scheduler, HUGE["algorithm.rollout"]
    assert admit(rollouts, 64e9, 32e9, 32e9) == admit(rollouts, 64e9) == []
    with pytest.raises(SpecError, match=r"for its learner .* more than 32.0 GB"):
        admit(rollouts, 32e9, 64e9)
    with pytest.raises(SpecError, match=r"jobs.big.algorithm.rollout: .* their nodes have 32.0 GB"):
        admit({"jobs": {"big": rollouts}}, 64e9, 16e9, 16e9)
