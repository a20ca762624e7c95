"""LEAP as a user meets it: learning, stages, resuming, playing and refusals."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import ObservationWrapper

from levelfleet import (
    BadInput,
    SpecError,
    load_policy,
    load_replays,
    load_spec,
    open_job,
    run_serial,
)
from levelfleet.client.serial import SerialRunner
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import TaskError
from levelfleet.core.formats.tensors import under
from levelfleet.core.unroll import ShardPosition
from levelfleet.envs.gym.lava_map import FLOOR, LavaMap
from levelfleet.policies.playing import play
from levelfleet.store.home import Home
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task
from tests.cluster.helpers import metrics, weights
from tests.helpers import assert_same_arrays, one_torch_thread, own_code  # noqa: F401
from tests.lava import FIELDS, LAVA_MAP, TINY_LEAP, field, steps_from

TINY = {"env": FIELDS, "algorithm": TINY_LEAP, "steps": 256}
TWO_FIELDS = field(size=5, num_levels=2)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    home = tmp_path_factory.mktemp("leap")
    new = {"levels": "all", "options": {"num_levels": 0, "start": "edge"}}
    evaluation = {"sample": 32, "suites": {"train": {}, "new": new}}
    spec = {"env": TWO_FIELDS, "algorithm": "leap", "steps": "24k", "evaluation": evaluation}
    return home, run_serial(spec, home)


def test_the_preset_learns(learnt):
    home, status = learnt
    scores = {score.suite: score for score in status.scores}
    assert (scores["train"].split, scores["new"].split) == ("train", "held_out")
    at_random = {"kind": "evaluate", "policy": "random", "env": TWO_FIELDS | {"levels": "0-99"}}
    assert scores["train"].completed >= 0.8 > 0.6 > run_serial(at_random, home).scores[0].completed
    assert np.mean([row["exact_reconstructions"] for row in metrics(status)[-5:]]) > 0.9
    network, is_close = load_policy(status.policy).distances, []
    for level in range(2):
        layout = LavaMap(**TWO_FIELDS["options"]).reset(seed=level)[0]["goal"][..., 0]
        cells, safe = torch.arange(25)[None], np.flatnonzero(layout == FLOOR)
        found = network.encoder(torch.tensor(layout).long().reshape(1, 25), cells, 0 * cells)[0]
        table = network(found[:, None], found).amin(dim=2)
        for start in safe:
            true = steps_from(layout, start).items()
            is_close += [abs(table[start, c] - n) <= 1 for c, n in true if n and c in safe]
        assert np.array_equal(network.terminal(found)[:, 0] > 0, layout.ravel() != FLOOR)
    assert np.mean(is_close) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"subgoals": 0}])
def test_it_plays_alike_in_a_job_in_load_policy_and_in_onnx(learnt, changes, tmp_path):
    home, status = learnt
    env = field(size=5, num_levels=0, max_steps=12) | {"levels": "0-7"}
    spec = {"policy": status.id, "env": env, "greedy": True}
    spec |= {"acting_options": changes}
    job, scored = (run_serial(spec | {"kind": kind}, home) for kind in ("replays", "evaluate"))
    policy, simulator = (
        load_policy(status.policy, acting_options=changes),
        LavaMap(**env["options"]),
    )
    session = onnxruntime.InferenceSession(open_job(scored.folder).export(tmp_path / "leap.onnx"))
    assert len(session.get_inputs()) == (2 if changes else 3)
    replays = load_replays(job.folder)
    for level in range(8):
        seen, state = simulator.reset(seed=level)[0], np.zeros((1, 9), np.float32)
        for time, action in enumerate(replays[level].actions):
            inputs = {f"obs.{name}": grid[None] for name, grid in seen.items()}
            exported, _, *rest = session.run(None, inputs | ({} if changes else {"state": state}))
            assert policy.act([seen], greedy=True, first=time == 0) == exported == action
            seen, (state,) = simulator.step(action)[0], rest or [None]


def test_a_plan_comes_from_its_episodes_own_stream(learnt):
    policy, env = load_policy(learnt[1].policy), load_spec({"env": TWO_FIELDS}).env
    starts = [Start(1, episode) for episode in range(8)]
    routes = [
        r["actions"].tolist() for _, r in play(policy, env, starts, PlaySettings(), record=True)
    ]
    ((_, alone),) = play(policy, env, starts[5:6], PlaySettings(), record=True)
    assert alone["actions"].tolist() == routes[5]
    seen = LavaMap(**TWO_FIELDS["options"]).reset(seed=1)[0]
    assert len(policy.decide([seen] * 16).memory.unique(dim=0)) > 1


def test_an_evaluation_says_what_it_changed_and_refuses_other_changes(tmp_path):
    home, status = tmp_path, run_serial(TINY, tmp_path)
    spec = {"kind": "evaluate", "policy": status.id, "env": FIELDS | {"levels": [0]}}
    before = weights(status.policy)
    job = run_serial(spec | {"acting_options": {"subgoals": 0}}, home)
    assert (
        load_policy(f"{job.folder}/inputs/policy.safetensors").metadata["method"]
        == "leap subgoals=0"
    )
    assert load_policy(status.policy).spec.subgoals == 3 and weights(status.policy) == before
    for changes, words in (
        ({"subgoal": 0}, "did you mean 'subgoals'"),
        ({"bits": 8}, "cannot change 'bits'"),
        ({"subgoals": -1}, "acting_options.subgoals: must be greater"),
        ({"candidates": 4}, "elites: must be at most candidates"),
    ):
        for policy in (status.id, status.policy):
            with pytest.raises(SpecError, match=words):
                run_serial(spec | {"policy": policy, "acting_options": changes}, home)
        with pytest.raises(BadInput, match=words):
            load_policy(status.policy, acting_options=changes)
    with pytest.raises(SpecError, match="random actions have none"):
        load_spec(spec | {"policy": "random", "acting_options": {"subgoals": 0}})
    with pytest.raises(SpecError, match="cannot go on from leap"):
        run_serial(spec | {"adapt": 1}, home)


def vae_of(status):
    return {name: each for name, each in weights(status.policy).items() if name.startswith("vae.")}


def stages(status):
    return [row["stage"] for row in metrics(status)]


def test_the_vae_stays_frozen_under_a_larger_budget_and_in_a_job_that_reuses_it(tmp_path):
    with SerialRunner.open(Home(tmp_path)) as runner:
        first = runner.run(runner.submit(TINY), lambda status: None)
        frozen, whole = vae_of(first), weights(first.policy)
        runner.resume(first.id, {"steps": 768})
        resumed = runner.run(first.id, lambda status: None)
    assert stages(resumed) == [1] * 2 + [2] * 10
    assert vae_of(resumed) == frozen and weights(resumed.policy) != whole
    sizes = [row["replay_size"] for row in metrics(resumed)]
    assert sizes == sorted(sizes)
    reused = run_serial(TINY | {"init_from": first.id, "seed": 1}, tmp_path)
    assert stages(reused) == [2] * 4 and vae_of(reused) == frozen
    for algorithm, words in ((TINY_LEAP | {"bits": 7}, "bits: 6"), ("ppo", "cannot start from")):
        with pytest.raises(SpecError, match=words):
            run_serial(TINY | {"init_from": first.id, "algorithm": algorithm}, tmp_path)


def learner_and_batches(spec, count, device="cpu"):
    task = Task(load_spec(spec))
    actor = Actor(task, lambda: None, device)
    for shard in range(2):
        actor.open(shard, ShardPosition())
    batches = [actor.roll_out(range(2)) for _ in range(count)]
    return lambda: Trainer(task, None, lambda: None, device=device, threads=1).agent, batches


@pytest.mark.parametrize("stop", [1, 3])
def test_a_checkpoint_holds_all_that_an_update_needs(stop):
    spec = TINY | {"env": field(max_steps=1), "algorithm": TINY_LEAP | {"target_every": 5}}
    new_agent, batches = learner_and_batches(spec, 4)  # no episode spans two unrolls
    steady, restored = new_agent(), new_agent()
    for update, unrolls in enumerate(batches):
        if update == stop:
            restored.load_state(steady.state()), restored.load_experience(steady.experience())
        for agent in (steady, restored)[: 1 + (update >= stop)]:
            agent.learn(unrolls, update, 0)
    assert_same_arrays(steady.state(), restored.state())


@pytest.mark.slow
def test_each_option_of_training_changes_the_weights():
    def trained(**changes):
        new_agent, batches = learner_and_batches(TINY | {"algorithm": TINY_LEAP | changes}, 4)
        agent = new_agent()
        for update, unrolls in enumerate(batches):
            agent.learn(unrolls, update, 0)
        return b"".join(each.tobytes() for each in under("policy", agent.state()).values())

    changes = {
        "vae_share": 0.2, "kl_coef": 1, "kl_cycle": 50, "encoder": "attention", "relabels": 0,
        "delusion_coef": 0, "learning_rate": 0.1, "capacity": 64, "warm_up": 150, "epsilon": 0.5,
        "target_every": 1, "priority_exponent": 0, "importance_exponent": 1, "max_distance": 5,
    }  # fmt: skip
    usual = trained()
    assert usual == trained()
    assert [name for name, value in changes.items() if trained(**{name: value}) == usual] == []


class Flicker(ObservationWrapper):
    def observation(self, seen):
        seen["observation"][..., 0][seen["observation"][..., 1] > 0] = 0
        return seen


def test_a_layout_that_changes_fails_the_job():
    env = FIELDS | {"wrappers": [f"{__name__}:Flicker"]}
    with own_code():
        new_agent, (unrolls,) = learner_and_batches(TINY | {"env": env}, 1)
    with pytest.raises(TaskError, match="needs a layout that stays as it is"):
        new_agent().learn(unrolls, 0, 0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"env": "gym/MiniGrid-LavaField-v0"}, "needs a Dict of two uint8 grids"),
        ({"env": "gym/CartPole-v1"}, "as gym/MiniGrid-LavaMap-v0 gives"),
        ({"env": "procgen/maze"}, "needs a Dict"),
        ({"kind": "experts"}, "makes no experts"),
        ({"env": FIELDS | {"frame_stack": 2}}, "env.frame_stack: with leap it must be 1"),
        ({"network": "mlp"}, "leap has none"),
        ({"sampler": "plr"}, "plr scores levels by advantages"),
        ({"resources": {"learners": 2}}, "resources.learners"),
        ({"precision": "bfloat16"}, "precision: with leap it must be float32"),
        ({"algorithm": {"name": "leap", "rnd": True}}, "rnd: unknown key"),
        ({"algorithm": {"name": "leap", "reward": "sign"}}, "it uses no rewards"),
        ({"algorithm": {"name": "leap", "subgoals": 0, "rounds": 2}}, "it has no subgoals"),
        ({"algorithm": {"name": "leap", "capacity": 500}}, "must hold warm_up"),
        ({"algorithm": {"name": "leap", "vae_share": 0}}, "vae_share"),
    ],
)
def test_what_cannot_work_is_refused(changes, words):
    with pytest.raises(SpecError, match=words):
        load_spec({"env": FIELDS, "algorithm": "leap"} | changes)


def test_the_preset_follows_the_grids_size():
    small, large = (load_spec({"env": env, "algorithm": "leap"}) for env in (FIELDS, LAVA_MAP))
    assert (small.algorithm.encoder, large.algorithm.encoder) == ("dense", "attention")
    for spec in (small, large):
        assert load_spec(spec.to_dict()) == spec and not spec.warnings()
    assert "warm_up" in load_spec(large, {"steps": "10k"}).warnings()[0]
