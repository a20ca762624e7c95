"""The one acting step, wherever it is taken."""

import warnings
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch

from levelfleet import BadInput, SpecError, load_policy, load_replays, load_spec, run_serial
from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.client.serial import SerialRunner
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.exporting.onnx_model import onnx_model
from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.inference import EagerStep, Inputs
from levelfleet.policies.playing import play
from levelfleet.policies.policy import Decision, Policy
from levelfleet.spec.job import amend
from levelfleet.spec.registry import BUILT_IN
from levelfleet.store.home import Home
from levelfleet.training.actor.actor import Batching
from tests.helpers import (
    assert_same_arrays,
    make_network,
    make_task,
    one_torch_thread,  # noqa: F401
    policy_of,
    roll_out,
)
from tests.toys import Lock, Training


class NeverFirst(ActorCriticPolicy):
    def choose(self, features, memory, first, noise):
        noise = noise - 1e9 * (torch.arange(noise.shape[1]) == 0)
        return super().choose(features, memory, first, noise)


class Table(Policy):
    """No network, no logits and no noise: it looks its action up."""

    def __init__(self, metadata):
        super().__init__(metadata)
        self.register_buffer("actions", torch.zeros(self.spaces.frame_shape))

    def choose(self, features, memory, first, noise):
        return Decision((features[:, -1] @ self.actions).long(), memory)

    def draw_noise(self, rng, shape, exploration):
        return np.zeros((*shape, 0), np.float32)


class Tabulator(Agent):
    """Tries the next action wherever the last one led nowhere."""

    table = np.zeros(4, np.float32)

    def update(self, batch, progress, rng):
        places = batch.stacks_of(batch.observations)[:, :, 0].argmax(axis=2)
        self.table = (self.table + (np.arange(4) == places.max()) * ~batch["rewards"].any()) % 3
        return {}

    def acting_weights(self):
        return {"actions": np.float32(self.table)}


def install(monkeypatch, policy_class, agent=PPOSpec.implementation):
    class OwnSpec(PPOSpec):
        implementation: ClassVar = agent
        policy: ClassVar = f"{__name__}:{policy_class.__name__}"

    monkeypatch.setitem(globals(), "OwnSpec", OwnSpec)
    monkeypatch.setitem(BUILT_IN["agents"], "own", f"{__name__}:OwnSpec")


def test_an_agents_own_policy_acts_in_training_evaluation_its_file_and_exports(
    monkeypatch, tmp_path
):
    install(monkeypatch, NeverFirst)
    env = {"id": "gym/MountainCar-v0", "max_episode_steps": 30}
    assert set(roll_out(make_task(env, name="own"))[0].arrays["actions"].ravel()) == {1, 2}
    jobs = {
        "train": {"env": env, "algorithm": {"name": "own", "rollout": 8}, "steps": 1},
        "replays": {"kind": "replays", "env": env, "policy": "$train", "episodes": 2},
    }
    train, replays = run_serial({"jobs": jobs}, tmp_path).jobs
    assert {a for each in load_replays(replays.folder) for a in each.actions} == {1, 2}
    policy, frames = load_policy(train.policy), np.zeros((200, 2), np.float32)
    assert set(policy.act(frames)) == {1, 2}
    policy.network.policy.bias.data[0] = 9
    file = make_task(env, name="own", network="mlp").policy_file(policy.weights(), 0)
    actions, logits = onnxruntime.InferenceSession(onnx_model(file)).run(None, {"obs": frames})
    assert logits.argmax(axis=1).max() == 0 < actions.min()

    monkeypatch.delitem(BUILT_IN["agents"], "own")
    with pytest.raises(BadInput, match="plug-in agent 'own', which is not installed"):
        load_policy(train.policy)


def test_a_policy_needs_no_network(monkeypatch):
    install(monkeypatch, Table)
    task, code = make_task("gym/Lock-v0", name="own"), Lock().code
    weights = {"actions": np.float32([*code, 0])}
    policy = policy_from_bytes(task.policy_file(weights, 0))
    assert policy.act(np.arange(3)).tolist() == code.tolist()
    assert play(policy, task.spec.env, [Start(0, 0)], PlaySettings())[0][0][3:6] == (1, 1, 3)
    assert roll_out(task, network=policy)[0].arrays["episode_returns"].tolist() == [1] * 10
    with pytest.raises(BadInput, match="no logits"):
        policy.logits([0])


def test_an_agent_trains_a_policy_that_has_no_network(monkeypatch, tmp_path):
    install(monkeypatch, Table, f"{__name__}:Tabulator")
    spec = {
        "env": "gym/Lock-v0",
        "algorithm": {"name": "own", "envs": 2, "rollout": 8},
        "steps": 160,
    }
    policy = load_policy(run_serial(spec, tmp_path).policy)
    assert policy.act(np.arange(3)).tolist() == Lock().code.tolist()


def test_a_serial_job_says_that_it_leaves_a_gpu_idle(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("levelfleet.client.serial.gpu_warning", lambda: "the driver is too old")
    spec = {"env": "gym/Lock-v0", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}
    assert run_serial(spec, tmp_path).warnings == ["training on the CPU, as the driver is too old"]
    assert not run_serial(spec | {"resources": {"device": "cpu"}}, tmp_path).warnings


def test_a_policy_is_in_eval_mode():
    task = make_task("gym/CartPole-v1")
    for policy in (task.new_policy(), policy_of(task, make_network(task))):
        assert not any(module.training for module in policy.modules())


SMALL = {"envs": 6, "rollout": 12}
CUE = {"id": "gym/Cue-v0", "frame_stack": 2}
FADING = {"start": 0.9, "end": 0.1}
CAPTURED = {
    "nature": ("procgen/maze", {"name": "ppo"}, {"name": "nature", "hidden": 8}),
    "impala": ("procgen/bigfish", {"name": "appo"}, {"name": "impala", "hidden": 8}),
    "memory": (CUE, {"name": "daac", "epsilon": FADING}, {"core": "lstm"}),
    "skills": ("gym/Plane-v0", {"name": "ppo_diayn"}, None),
    "fields": ("gym/Panel-v0", {"name": "ppo"}, {"name": "nature", "hidden": 8}),
    "macros": ("gym/Lock-v0", {"name": "dqn", "batch_envs": 6, "macros": [[0, 1, 2]]}, None),
    "es": ("gym/Plane-v0", {"name": "es"}, None),
}


@pytest.mark.filterwarnings("error:the acting step")
@pytest.mark.parametrize("name", CAPTURED)
def test_a_replayed_acting_step_equals_the_eager_one(name, monkeypatch):
    env, algorithm, network = CAPTURED[name]
    eager = Training(env, SMALL | algorithm, network)
    monkeypatch.setenv("LEVELFLEET_CAPTURE", "recorder")
    replayed, rng = Training(env, SMALL | algorithm, network), np.random.default_rng(0)
    for version in range(2):  # new weights and a new epsilon must reach the replay
        weights = eager.network.weights()
        weights["policy.weight"] = rng.standard_normal(weights["policy.weight"].shape, np.float32)
        assignment = eager.curriculum.assignment(version * eager.task.spec.budget, version).arrays()
        unrolls = []
        for actor in (eager.actor, replayed.actor):
            actor.adopt(version, weights | assignment)
            unrolls.append(actor.roll_out(range(eager.task.spec.shards)))
        for ours, theirs in zip(*unrolls, strict=True):
            assert ours.arrays.keys() == theirs.arrays.keys()
            for key, array in ours.arrays.items():
                np.testing.assert_allclose(theirs.arrays[key], array, atol=1e-4, err_msg=key)
    assert replayed.actor._inference._captured.graphs


def test_a_policy_that_does_not_vouch_for_itself_is_not_captured(monkeypatch):
    install(monkeypatch, NeverFirst)
    monkeypatch.setenv("LEVELFLEET_CAPTURE", "recorder")
    task = make_task("gym/MountainCar-v0", name="own")
    with pytest.warns(match="the acting step is not captured.*is_capturable"):
        eager = roll_out(task)[0]
    monkeypatch.setattr(NeverFirst, "is_capturable", True, raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_arrays(roll_out(task)[0].arrays, eager.arrays)


@pytest.mark.parametrize(("repeats", "encoded"), [(True, [2]), (False, [4] * 6)])
def test_repeats_are_encoded_once_and_looked_for_only_while_there_are_any(repeats, encoded):
    task, sizes, rng = make_task("gym/CartPole-v1"), [], np.random.default_rng(0)
    policy = task.new_policy()
    encode, step = policy.encode, EagerStep(policy, probe_steps=3)
    two = rng.random((2, 1, 4), np.float32)
    rest = np.zeros((4, 0), np.float32), np.zeros(4, bool), np.zeros((4, 3), np.float32)
    for _ in range(6):
        seen = two[[0, 1, 1, 0]] if repeats else rng.random((4, 1, 4), np.float32)
        policy.encode = lambda stacks: sizes.append(len(stacks)) or encode(stacks)
        logits = step(Inputs(seen, *rest)).logits
        torch.testing.assert_close(logits, policy.network(torch.tensor(seen))[0])
    assert sizes == encoded and (step._known is not None) == repeats


@pytest.mark.parametrize("env", ["procgen/starpilot", "atari/pong"])
def test_unrolls_do_not_depend_on_the_cores_or_on_the_other_shards(env):
    small = {"envs": 4, "rollout": 8}, {"name": "mlp", "hidden": 4}
    alone, together = Training(env, *small), Training(env, *small)
    for cores in (3, 1, 2):
        together.actor.cores = cores
        for ours, theirs in zip(alone.play(), together.play(), strict=True):
            assert_same_arrays(ours.arrays, theirs.arrays)
    together.actor.close()


@pytest.mark.parametrize("quicker", [1, 2])
def test_the_quicker_of_one_batch_and_two_halves_is_kept(quicker):
    batching, counts = Batching(), []
    for _ in range(40):
        groups = batching.groups("abc")
        assert sorted("".join(groups)) == list("abc")
        counts.append(len(groups))
        batching.observe(len(groups), 1 if len(groups) == quicker else 2)
    assert counts[:2] == [1, 2] and counts[2:].count(quicker) == 37


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"algorithm.name": "appo"}, "always overlaps"),
        ({"algorithm.name": "reptile"}, "follow the update"),
        ({"algorithm.name": "rllib/ppo"}, "no such thing"),
        ({"algorithm.name": "ppo", "kind": "experts"}, "newest weights"),
    ],
)
def test_overlap_is_refused_where_it_cannot_hold(changes, words):
    with pytest.raises(SpecError, match=f"algorithm.overlap: .*{words}"):
        load_spec({"env": "procgen/maze", "algorithm": {"overlap": True}}, changes)


def test_overlap_plays_on_weights_one_update_old_and_resumes_exactly(tmp_path):
    algorithm = {"envs": 4, "rollout": 8, "minibatches": 1, "overlap": True}
    env, network = {"id": "procgen/bigfish", "max_episode_steps": 11}, {"name": "mlp", "hidden": 4}
    naive = Training(env, algorithm, network, steps=5 * 32)
    versions = [naive.network.weights()] * 2
    for update in range(5):
        naive.actor.adopt(update, versions[-2])
        naive.learn(naive.actor.roll_out(range(2)))
        versions.append(naive.network.weights())

    with SerialRunner.open(Home(tmp_path)) as runner:
        job = runner.submit(amend(naive.task.spec, {"steps": 2 * 32}))
        runner.run(job, lambda status: None)
        runner.resume(job, {"steps": 5 * 32})
        status = runner.run(job, lambda status: None)
    assert_same_arrays(load_policy(status.policy).weights(), versions[-1])


def test_the_recipe_of_a_released_job_is_unchanged():
    spec = load_spec({"env": "procgen/maze"})
    assert spec.recipe == "db211f3adaff" != load_spec(spec, {"algorithm.overlap": True}).recipe
