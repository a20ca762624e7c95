"""Users' losses and bonuses, against plain torch and beside every gradient agent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks.common import metrics
from levelfleet import SpecError, load_policy, load_spec, run_serial
from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.spec.agents import agent_section
from levelfleet.spec.job import amend, stored_spec
from levelfleet.training.learner.trainer import Trainer
from tests.gpu.test_captured_updates import Pair
from tests.helpers import assert_same_arrays, joined, one_torch_thread, own_code  # noqa: F401
from tests.toys import SMALLEST, Training

IDEA = """
import random
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from levelfleet.algorithms.engine import Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.ppo.spec import PPOSpec

seen = []

def smoothness(features, next_features, power=2):
    return (features - next_features).abs().pow(power).mean(dim=1)

def contrastive(features, next_features, Heat):
    logits, labels = features @ next_features.T / Heat, torch.arange(len(features))
    return F.cross_entropy(logits, labels), {"hits": (logits.argmax(dim=1) == labels).sum()}

def spy(observations, next_observations, features, next_features, actions, rewards, dones,
        terminated, logits, values, encode, network):
    seen.append(locals() | {"encoded": encode(next_observations), "both": network(observations)})
    return 0

def spy_on_policy(observations, log_probs, old_log_probs, values, old_values, advantages, returns):
    seen.append(locals())
    return 0

def low_values(values):
    return (values + 5).square()

def noisy(features, rng):
    noise = torch.randn_like(features) * random.random() * np.random.rand() * rng.random()
    return (features * noise).mean()

def rightwards(actions, size=1):
    return size * (actions == 1)

class Inverse(nn.Module):
    def __init__(self, action_count, hidden=4):
        super().__init__()
        self.head = nn.Sequential(nn.LazyLinear(hidden), nn.Linear(hidden, action_count))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, features, next_features, actions):
        self.calls += 1
        return F.cross_entropy(self.head(torch.cat([features, next_features], 1)), actions)

class Distillation(nn.Module):
    def __init__(self, observation_shape):
        super().__init__()
        self.target, self.guess = (nn.Linear(observation_shape[-1], 8) for _ in range(2))

    def forward(self, next_observations):
        gaps = self.guess(next_observations) - self.target(next_observations).detach()
        return gaps.flatten(1).square().mean(dim=1)

    def loss(self, next_observations):
        return self(next_observations)

class Shrink(Part):
    def build(self, power=2):
        self.power = power

    def terms(self, rng):
        def loss(indices, features):
            share = features.pow(self.power).sum()
            return self.weight * share, {"shrink": share}
        return [Term(self.batch.observations.ravel(), loss)]

class Loose:
    def __init__(self): self.head = nn.Linear(8, 1)
    def __call__(self, features): return self.head(features)

def typo(featurs): ...
def weighted(features, weight=1): ...
def estimated(advantages): ...
def detached(features): return features.detach().square().mean()
def not_a_number(features): return (features * 0).log().mean()
def steep(features): return (features - features).square().sum().sqrt()
def wide(features): return features
def forgetful(features): features.sum()
def scalar(rewards): return rewards.sum()
"""
CART = {"id": "gym/CartPole-v1", "max_episode_steps": 12}
SMALL = {"name": "mlp", "hidden": 8, "layers": 1, "normalize": False}
GRADIENT_AGENTS = ["ppo", "appo", "impala", "a2c", "trpo", "ppg", "daac", "dqn", "pqn", "reptile"]


@pytest.fixture(autouse=True)
def idea():
    with own_code(idea=IDEA):
        yield


def algorithm(name="ppo", **options):
    fields = agent_section(name).model_fields
    least = SMALLEST | {"n_step": 1, "reward": "raw", "reward_scale": 1}
    return {"name": name} | {key: each for key, each in least.items() if key in fields} | options


def training(name="ppo", network=None, fields=None, **options):
    return Training(CART, algorithm(name, **options), SMALL | (network or {}), **fields or {})


def spec_with(name="ppo", **options):
    return load_spec({"env": CART, "algorithm": {"name": name} | options})


def distance(one, other):
    ours, theirs = one.network.weights(), other.network.weights()
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours)


def transitions(unrolls):
    """Of each step, written out naively: what it saw and led to, and how it ended."""
    for unroll in unrolls:
        whole, arrays = joined([unroll]), unroll.arrays
        finals = iter(arrays["frames"][arrays["final_stacks"]])
        for env, time in np.ndindex(whole["actions"].shape):
            seen, done = whole["seen"][env], whole["first"][env, time + 1]
            is_cut = whole["truncated"][env, time]
            after = next(finals) if is_cut else seen[time] if done else seen[time + 1]
            yield seen[time], after, whole["actions"][env, time], done, done and not is_cut


def inputs(run, stacks):
    return run.network.prepare(torch.tensor(np.stack(stacks)))


@pytest.mark.parametrize("name", GRADIENT_AGENTS)
def test_a_loss_moves_every_agent_by_its_weight_alone(name):
    updates = 20 if name == "pqn" else 2  # RAdam's first steps are tiny
    plain, idle, active = (
        training(name, losses={"idea:smoothness": weight}).run(updates)
        for weight in (False, 0, 100)
    )
    assert distance(idle, plain) == 0 and distance(active, plain) > 1e-4
    assert active.rows[-1]["idea:smoothness"] < idle.rows[-1]["idea:smoothness"]


@pytest.mark.parametrize("name", GRADIENT_AGENTS)
def test_a_loss_gets_the_true_steps_of_a_whole_minibatch(name):
    run = training(name, losses="idea:spy", rollout=64, **{"batch": 512} if name == "dqn" else {})
    unrolls = run.play()
    run.learn(unrolls)
    seen, after, *columns = zip(*transitions(unrolls), strict=True)
    assert any(columns[2]) and columns[1] != columns[2], "both kinds of ending must occur"
    actions, dones, terminated = columns
    dones = terminated if name == "dqn" else dones

    def rows(*columns):
        return set(zip(*(map(str, np.asarray(each).tolist()) for each in columns), strict=True))

    truth = rows(inputs(run, seen), inputs(run, after), actions, dones, terminated)
    given = load("idea:seen")[-1]
    names = "observations", "next_observations", "actions", "dones", "terminated"
    assert rows(*map(given.get, names)) <= truth and (given["rewards"] == 1).all()
    assert len(given["features"]) == run.task.spec.algorithm.minibatch_size
    torch.testing.assert_close(given["encoded"], given["next_features"])
    torch.testing.assert_close(given["both"], (given["logits"], given["values"]))


@pytest.mark.parametrize("options", [{}, {"network": {"core": "gru"}}, {"diayn": True}])
def test_a_loss_has_the_minibatch_of_the_step_with_its_memory_and_skills(options):
    run = training(losses="idea:spy_on_policy", learning_rate=0, **options).run(2)
    *_, first, second = load("idea:seen")
    both = torch.cat([first["observations"], second["observations"]])
    assert len(both.unique(dim=0)) == len(both) == 64
    for given in (first, second):
        torch.testing.assert_close(given["log_probs"], given["old_log_probs"])
        torch.testing.assert_close(given["values"], given["old_values"])
        assert abs(given["advantages"].mean()) < 1e-5 < given["returns"].mean()
    assert run.rows[-1]["idea:spy_on_policy"] == 0


def test_a_contrastive_loss_has_the_gradient_of_plain_torch_however_work_is_cut():
    def gradients(weight, threads, micro_batch):
        losses = {"idea:contrastive": {"weight": weight, "Heat": 0.5}}
        resources = {"resources": {"micro_batch": micro_batch}}
        options = {"minibatches": 1, "max_grad_norm": 1e9, "learning_rate": 0}
        run = training(fields=resources, losses=losses, **options)
        trainer = Trainer(run.task, None, lambda: None, device="cpu", threads=threads)
        row = trainer.learn(unrolls := run.play(), 0, 0.0)
        trainer.close()
        return run, unrolls, row, [p.grad for p in trainer.agent.network.encoder.parameters()]

    run, unrolls, _, without = gradients(0, 1, 128)
    seen, after, *_ = zip(*transitions(unrolls), strict=True)
    encoder = deepcopy(run.network.encoder)
    logits = encoder(inputs(run, seen)) @ encoder(inputs(run, after)).T / 0.5
    loss = F.cross_entropy(logits, torch.arange(64))
    expected = torch.autograd.grad(3 * loss, list(encoder.parameters()))
    for threads, micro_batch in ((1, 128), (1, 4), (2, 4)):
        *_, row, found = gradients(3, threads, micro_batch)
        assert row["idea:contrastive"] == pytest.approx(loss.item())
        assert row["idea:contrastive/hits"] == (logits.argmax(dim=1) == torch.arange(64)).sum()
        for ours, base, theirs in zip(found, without, expected, strict=True):
            torch.testing.assert_close(ours - base, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:the update is not captured")
@pytest.mark.parametrize("capture", ["", "recorder"])
def test_two_learners_and_the_path_of_a_gpu_count_a_loss_once(capture, monkeypatch):
    alone = training(losses={"idea:contrastive": {"Heat": 0.1}}, bonuses="idea:rightwards")
    expected = alone.learn(unrolls := alone.play())
    monkeypatch.setenv("LEVELFLEET_CAPTURE", capture)
    shares, barrier = {}, threading.Barrier(2, timeout=60)
    options = {"check_stop": lambda: None, "device": "cpu", "threads": 1}
    group = [Trainer(alone.task, None, group=Pair(r, shares, barrier), **options) for r in range(2)]
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(lambda member: member.learn(unrolls, 0, 0.0), group))
    for member, row in zip(group, rows, strict=True):
        assert distance(member.agent, alone) < 1e-5
        for key in ("idea:contrastive", "idea:rightwards", "grad_norm"):
            assert row[key] == pytest.approx(expected[key], rel=1e-4)


def test_continuous_actions_have_a_row_for_each_step():
    own = algorithm(losses=["idea:spy", "idea:spy_on_policy"], learning_rate=0)
    Training("gym/Plane-v0", own, SMALL).run(1)
    *_, given, on_policy = load("idea:seen")
    assert (given["actions"].shape, given["logits"].shape) == ((32, 2), (32, 4))
    torch.testing.assert_close(on_policy["log_probs"], on_policy["old_log_probs"])


@pytest.mark.parametrize("name", ["daac", "trpo", "ppg"])
def test_a_loss_on_values_reaches_a_separate_critic(name):
    idle, active = (training(name, losses={"idea:low_values": weight}).run(3) for weight in (0, 10))
    assert active.network.value.bias < 0 < idle.network.value.bias


def test_trpo_keeps_its_trust_region_and_trains_the_layers_of_a_loss():
    run = training("trpo", losses={"idea:Inverse": 50})
    before = run.agent.state()["layers/idea:Inverse.head.1.weight"]
    assert 0 < run.run(1).rows[0]["approx_kl"] <= 0.01
    assert not np.array_equal(before, run.agent.state()["layers/idea:Inverse.head.1.weight"])


def test_dqn_says_that_its_transitions_span_several_steps():
    with pytest.warns(UserWarning, match="transitions of up to 3 steps"):
        training("dqn", n_step=3, losses="idea:smoothness")


def test_global_generators_give_equal_bits_and_are_left_as_they_were():
    def trained(seed):
        torch.manual_seed(seed), np.random.seed(seed)
        state = training(losses="idea:noisy").run(2).agent.state()
        assert np.random.rand() == np.random.RandomState(seed).rand()
        return state

    assert_same_arrays(trained(1), trained(2))


def test_the_layers_of_a_loss_are_trained_and_restored():
    options = {"losses": {"idea:Inverse": {"hidden": 3}}, "bonuses": "idea:Distillation"}
    run, restored = training(**options), training(**options)
    start = run.agent.state()
    assert start["layers/idea:Inverse.head.0.weight"].shape == (3, 16)
    state = run.run(1).agent.state()
    moved = {key for key in start if not np.array_equal(start[key], state[key])}
    assert {"layers/idea:Inverse.head.0.weight", "layers/idea:Distillation.guess.bias"} <= moved
    assert "layers/idea:Distillation.target.bias" not in moved
    assert state["layers/idea:Inverse.calls"] == 2
    restored.agent.load_state(state)
    unrolls = run.play()
    for each in (run, restored):
        row = each.trainer.learn(unrolls, 1, 0.0)
    assert_same_arrays(run.agent.state(), restored.agent.state())
    assert row["idea:Distillation/loss"] < row["idea:Distillation"]


@pytest.mark.parametrize("name", ["ppo", "impala", "trpo", "dqn"])
def test_a_bonus_is_learnt_from_as_a_reward_would_be(name):
    bonuses = {"idea:rightwards": {"weight": 0.5, "size": 4}}
    ours, plain = training(name, bonuses=bonuses), training(name)
    unrolls = ours.play()
    row = ours.learn(unrolls)
    actions = np.concatenate([unroll.arrays["actions"] for unroll in unrolls])
    assert row["idea:rightwards"] == 4 * actions.mean()
    for unroll in unrolls:
        assert (unroll.arrays["rewards"] == 1).all()
        unroll.arrays["rewards"] += 2 * unroll.arrays["actions"]
    plain.learn(unrolls)
    assert distance(ours, plain) == 0


def test_a_part_needs_no_spec_class():
    idle, active = (
        training(losses={"idea:Shrink": {"weight": weight, "power": 4}}).run(2) for weight in (0, 9)
    )
    assert active.agent.parts[0].power == 4
    assert active.rows[-1]["shrink"] < idle.rows[-1]["shrink"]


def test_a_job_logs_them_and_its_policy_and_returns_are_free_of_them(tmp_path):
    own = algorithm(losses="idea:Inverse", bonuses={"idea:rightwards": 100})
    status = run_serial({"env": CART, "algorithm": own, "network": SMALL, "steps": 128}, tmp_path)
    row = metrics(status)[-1]
    assert row["idea:Inverse"] > 0 < row["idea:rightwards"] and row["mean_return"] <= 12
    assert not any("idea" in key for key in load_policy(Path(status.policy)).weights())


@pytest.mark.slow
def test_a_loss_beside_cloning_sees_the_replays(tmp_path):
    cloning = {"name": "bc", "replays": "$replays", "batch": 16, "minibatches": 2, "rollout": 2}
    jobs = {
        "replays": {"kind": "replays", "env": CART | {"levels": "0-3"}, "policy": "random"},
        "bc": {
            "env": CART,
            "network": SMALL,
            "algorithm": cloning | {"losses": "idea:spy"},
            "steps": 64,
        },
    }
    status = run_serial({"jobs": jobs}, tmp_path)
    assert status.state == "succeeded", status.error
    given = load("idea:seen")[-1]
    # A push to the right makes the cart faster, and nothing follows an episode's last step.
    change = (given["next_observations"] - given["observations"])[:, 0, 1].sign()
    assert change.equal((2.0 * given["actions"] - 1) * ~given["dones"]) and len(change) == 16


def test_every_short_form_means_the_same():
    whole = spec_with(losses={"idea:smoothness": {"weight": 1}})
    for short in (
        "idea:smoothness",
        ["idea:smoothness"],
        {"idea:smoothness": 1.0},
        [{"idea:smoothness": True}],
    ):
        assert spec_with(losses=short) == whole
    assert whole.method == "ppo+idea:smoothness" and hash(whole.algorithm)
    for off in (None, False, [], {"idea:smoothness": False}, {"idea:missing": "off"}):
        assert spec_with(losses=off).to_dict() == spec_with().to_dict()
    assert not {"losses", "bonuses"} & spec_with().to_dict()["algorithm"].keys()


def test_a_resolved_spec_is_read_and_amended_with_no_code(monkeypatch):
    schedule = {"start": 1, "end": 0}
    spec = spec_with(
        losses={"idea:contrastive": {"Heat": 2, "weight": schedule}}, bonuses="idea:Distillation"
    )
    monkeypatch.setattr("levelfleet.code.running._entered", [])
    assert stored_spec(spec.to_dict()) == amend(spec, []) == spec
    path = "algorithm.losses.idea:contrastive"
    changed = amend(spec, [f"{path}.weight=0.5", f"{path}.Heat=3"]).algorithm.losses
    assert changed["idea:contrastive"].weight.at(0) == 0.5
    assert changed["idea:contrastive"].options == {"Heat": 3}
    assert not amend(spec, [f"{path}=false"]).algorithm.losses
    with pytest.raises(SpecError, match="cannot change once"):
        amend(spec, ["algorithm.losses.idea:smoothness=1"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": "idea:typo"}, "'featurs'.*did you mean 'features'.*can ask for observations"),
        ({"losses": "idea:contrastive"}, "'Heat', which the spec does not give as an option"),
        ({"losses": {"idea:smoothness": {"powr": 1}}}, "no option 'powr'; did you mean 'power'"),
        ({"losses": {"idea:smoothness": {"features": 1}}}, "asks for 'features'; to make"),
        ({"losses": {"idea:smoothness": -1}}, "idea:smoothness.weight: must not be negative"),
        ({"losses": "idea:weighted"}, "cannot have a parameter 'weight'"),
        ({"losses": "idea:smothness"}, "did you mean 'idea:smoothness'"),
        ({"losses": "idea:seen"}, "is a list"),
        ({"losses": "idea:PPOSpec"}, "is a spec class"),
        ({"losses": "curl"}, "switch it on as algorithm.curl"),
        ({"losses": "idea:estimated", "name": "dqn"}, "dqn lacks, as its buffer.*can ask for"),
        ({"losses": "idea:estimated", "name": "impala"}, "impala lacks"),
        ({"bonuses": "idea:estimated"}, "come after the bonuses"),
        ({"losses": "idea:smoothness", "bonuses": "idea:smoothness"}, "is a loss too"),
        ({"losses": "idea:smoothness", "name": "es"}, "es cannot take it, as its learner"),
        ({"bonuses": "idea:rightwards", "name": "rllib/ppo"}, "rllib/ppo cannot take it"),
        ({"bonuses": "idea:rightwards", "name": "bc", "replays": "j0123456789"}, "from rewards"),
        ({"losses": "idea:Shrink", "name": "trpo"}, "out of its trust region"),
    ],
)
def test_a_mistake_is_refused_at_submission(options, message):
    with pytest.raises(SpecError, match=f"^algorithm.(losses|bonuses).*{message}"):
        spec_with(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": "idea:Loose"}, "idea:Loose has layers, so it must be an nn.Module"),
        ({"losses": "idea:detached"}, "idea:detached has no gradient"),
        ({"losses": "idea:not_a_number"}, "idea:not_a_number is NaN or infinite"),
        ({"losses": "idea:steep"}, "the gradient of idea:steep is NaN"),
        ({"losses": "idea:steep", "name": "trpo"}, "the gradient of idea:steep is NaN"),
        ({"losses": "idea:wide"}, r"idea:wide returned shape \(32, 8\)"),
        ({"losses": "idea:forgetful"}, "idea:forgetful is a NoneType; return a tensor"),
        ({"bonuses": "idea:scalar"}, "a bonus is one number for each of the 64 steps"),
    ],
)
def test_a_bad_result_is_named_at_the_first_update(options, message):
    with pytest.raises(CodeError, match=message):
        training(**options).run(1)
