"""A part and an agent without a network, added from outside the package by entry points."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.common import metrics, plug_ins
from levelfleet import SpecError, catalogue, load_policy, load_spec, run_serial, spec_schema
from levelfleet.client.serial import SerialRunner
from levelfleet.coordinator.scheduling.footprints import learner_footprint
from levelfleet.coordinator.scheduling.memory_needs import needs_of
from levelfleet.store.home import Home
from levelfleet.training.learner.checkpoint import Checkpoint
from tests.helpers import assert_same_arrays, one_torch_thread  # noqa: F401
from tests.plugin.toy_agent_options import ENTRY_POINTS

LAKE = {"id": "gym/FrozenLake-v1", "options": {"is_slippery": False}}
TABULAR = {"env": LAKE, "algorithm": "tabular_q", "steps": 8192}
PPO = {"name": "ppo", "envs": 2, "rollout": 16, "epochs": 1, "minibatches": 2}
ROUNDING = 1e-5


@pytest.fixture(autouse=True)
def installed():
    with plug_ins(ENTRY_POINTS):
        yield


def resumed(status, home, steps):
    with SerialRunner.open(Home(home)) as runner:
        runner.resume(status.id, {"steps": steps})
        return runner.run(status.id, print)


def saved_state(status):
    newest = max(Path(status.folder, "checkpoints").glob("*.safetensors"))
    return Checkpoint.loads(newest.read_bytes()).agent


def with_part(home, options, steps=64):
    algorithm = PPO | {"action_guess": options, "learning_rate": 1e-3}
    return run_serial({"env": LAKE, "algorithm": algorithm, "steps": steps}, home)


def test_a_part_changes_training_by_its_weight_alone(tmp_path):
    plain, idle, active = (
        with_part(tmp_path, each) for each in (False, {"weight": 0}, {"weight": 5})
    )

    def distance(status):
        ours, theirs = (load_policy(each.policy).weights() for each in (status, plain))
        return max(np.abs(ours[name] - theirs[name]).max() for name in ours)

    assert distance(idle) < ROUNDING and distance(active) > 100 * ROUNDING
    assert "action_guess_loss" in metrics(active)[-1].keys() - metrics(plain)[-1].keys()


def test_a_part_is_checkpointed_and_kept_from_the_policy(tmp_path):
    half = with_part(tmp_path, True)
    before, key = saved_state(half), "layers/action_guess.head.weight"
    after = saved_state(resumed(half, tmp_path, 128))
    assert not np.array_equal(before[key], after[key])
    assert not any("action_guess" in name for name in load_policy(half.policy).weights())
    assert after["optimizer/layers.action_guess.head.weight/step"] == 8


def test_a_part_is_written_checked_and_listed_like_a_built_in_one():
    def spec(env=LAKE, **options):
        return load_spec({"env": env, "algorithm": options})

    on = spec(action_guess={"smoothing": "1e-1"}, rnd=True)
    assert on.algorithm.action_guess.smoothing == 0.1 and load_spec(on.to_dict()) == on
    assert on.method == "ppo+rnd+action_guess"
    assert "action_guess" not in spec(action_guess=False).to_dict()["algorithm"]
    for refused, message in (
        ({"action_gues": True}, "action_gues: unknown key; did you mean 'action_guess'"),
        ({"action_guess": {"smoothing": 2}}, "action_guess.smoothing: must be less"),
        ({"action_guess": True, "name": "trpo"}, "action_guess: trpo cannot take it"),
        ({"action_guess": True, "env": "gym/Pendulum-v1"}, "action_guess: needs discrete"),
    ):
        with pytest.raises(SpecError, match=f"^algorithm.{message}"):
            spec(**refused)
    (entry,) = (each for each in catalogue()["parts"] if each.name == "action_guess")
    assert entry.options == {"weight": 0.1, "smoothing": 0} and all(entry.descriptions.values())
    assert "action_guess" in str(spec_schema())


def test_an_agent_without_a_network_learns_is_evaluated_and_plays(tmp_path, monkeypatch):
    monkeypatch.setattr("levelfleet.algorithms.engine.Engine.__init__", pytest.fail)
    status = run_serial(TABULAR | {"steps": 16_384}, tmp_path)
    assert metrics(status)[0]["mean_return"] < 0.1

    def score(policy):
        spec = {"kind": "evaluate", "policy": policy, "env": LAKE | {"levels": "0-19"}}
        return np.mean([each.returns for each in run_serial(spec, tmp_path).results])

    assert score(status.id) == 1 and score("random") < 0.3
    policy = load_policy(status.policy)
    assert policy.act(np.array([13, 14])).tolist() == [2, 2]  # to the right, where the goal is
    assert policy.weights().keys() == {"q"}


def test_it_resumes_with_its_table(tmp_path):
    half = run_serial(TABULAR, tmp_path)
    before = saved_state(half)
    assert before["policy/q"].any()
    with SerialRunner.open(Home(tmp_path)) as runner:
        runner.resume(half.id, {"steps": 8192 + 256, "algorithm.step_size": 0})
        status = runner.run(half.id, print)
    assert [row["steps"] for row in metrics(status)][-2:] == [8192, 8192 + 256]
    assert_same_arrays(saved_state(status), before)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"network": "mlp"}, "network: tabular_q has none"),
        ({"algorithm": {"name": "tabular_q", "learning_rate": 1}}, "learning_rate: unknown key"),
        ({"algorithm": {"name": "tabular_q", "rnd": True}}, "rnd: unknown key"),
        ({"resources": {"learners": 2}}, "resources.learners: with tabular_q it must be 1"),
        ({"sampler": "plr"}, "sampler.name: with tabular_q it must be uniform or round_robin"),
    ],
)
def test_it_refuses_what_only_gradient_agents_have(fields, message):
    with pytest.raises(SpecError, match=message):
        load_spec(TABULAR | fields)


def test_its_spec_has_no_network_and_its_memory_counts_the_table():
    spec = load_spec(TABULAR)
    assert spec.to_dict()["network"] is None and load_spec(spec.to_dict()) == spec
    needs = {need.field: need.learner for need in needs_of(spec)}
    assert (needs["network"], needs["algorithm"]) == (0, 2 * 4 * 16 * 4)
    assert learner_footprint(spec, False) < learner_footprint(load_spec({"env": LAKE}), False)


def test_their_options_are_read_without_torch():
    code = (
        "import sys, levelfleet; "
        "levelfleet.load_spec({'env': 'procgen/maze', 'algorithm': {'action_guess': True}}); "
        "print({'torch', 'numpy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
