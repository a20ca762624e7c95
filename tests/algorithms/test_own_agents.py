"""Agents that a spec names as `module:Class`, with no spec class."""

from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.common import metrics
from levelfleet import SpecError, load_spec, run_serial
from levelfleet.code.names import CodeError
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.policies.file import policy_from_bytes
from levelfleet.spec import registry
from levelfleet.spec.agents import policy_path
from levelfleet.spec.job import amend, stored_spec
from tests.helpers import assert_same_arrays, one_torch_thread, own_code  # noqa: F401
from tests.toys import Training

IDEA = """
import torch
from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import BaseAgent
from levelfleet.algorithms.dqn.agent import DQN
from levelfleet.algorithms.ppg.agent import PPG
from levelfleet.algorithms.ppo.agent import PPO
from levelfleet.algorithms.ppo.spec import PPOSpec
from tests.plugin.toy_agents import TablePolicy, TabularQ

class Penalised(PPO):
    def __init__(self, setup, Beta=1.0, sizes=(1,)):
        super().__init__(setup)
        self.beta, self.sizes = Beta, sizes

    def policy_loss(self, progress, old, outputs):
        loss, metrics = super().policy_loss(progress, old, outputs)
        return loss + self.beta * metrics["approx_kl"], metrics

class Further(Penalised):
    def __init__(self, setup, depth, **others):
        super().__init__(setup, **others)

class Phasic(PPG): ...
class Q(DQN): ...

class Reinforce(Agent):
    def update(self, batch, progress, rng):
        def loss(old, features):
            logits = self.network.heads(features)[0]
            log_probs, _ = self.network.distribution.log_prob_and_entropy(logits, old["actions"])
            return -log_probs * old["advantages"] * torch.rand(()), {}

        minibatches = self.samples(batch, 1.0).minibatches(self.spec.minibatches, rng)
        return averaged([self.descend([each.term(loss)], progress, rng) for each in minibatches])

class Loner(Agent):
    def update(self, batch, progress, rng):
        self.network.policy.weight.data += 1
        return {}

class Silent(Agent):
    def update(self, batch, progress, rng): ...

class Table(TabularQ):
    policy_class = TablePolicy

    def __init__(self, setup, step_size):
        super().__init__(setup)

class Blind(BaseAgent):
    update = Loner.update

class Idle(Agent): ...

class Twice(PPO):
    def __init__(self, setup, gamma=0.9): ...

class Shadow(PPO):
    def __init__(self, setup, budget=3): ...

def size(features):
    return features.square().mean()

def ones(rewards):
    return rewards
"""
CART, SMALL = "gym/CartPole-v1", {"name": "mlp", "hidden": 8, "layers": 1}
SHORT = {"envs": 2, "rollout": 16, "epochs": 2, "minibatches": 2}
LAKE = {"id": "gym/FrozenLake-v1", "options": {"is_slippery": False}}


@pytest.fixture(autouse=True)
def idea():
    with own_code(idea=IDEA):
        yield


@pytest.fixture
def leave_code(monkeypatch):
    return lambda: monkeypatch.setattr("levelfleet.code.running._entered", [])


def spec_of(name, env=CART, **options):
    return load_spec({"env": env, "algorithm": {"name": name} | options})


def trained(name, **options):
    return Training(CART, SHORT | {"name": name} | options, SMALL).run(2)


def test_a_subclass_of_ppo_is_ppo_but_for_what_it_changes():
    plain, same = trained("ppo"), trained("idea:Penalised", Beta=0, sizes=[2, 3])
    assert_same_arrays(plain.agent.state(), same.agent.state())
    assert same.agent.sizes == [2, 3] and hash(same.task.spec.algorithm)
    held = trained("idea:Further", Beta=1000, depth=1)
    assert held.rows[0]["approx_kl"] < plain.rows[0]["approx_kl"]


@pytest.mark.parametrize(("name", "base"), [("idea:Phasic", "ppg"), ("idea:Q", "dqn")])
def test_it_inherits_presets_and_refusals(name, base):
    ours, theirs = (spec_of(each, "procgen/maze").to_dict() for each in (name, base))
    del ours["algorithm"]["probed"]
    assert ours["algorithm"] == theirs["algorithm"] | {"name": name}
    assert (ours["network"], ours["method"]) == (theirs["network"], name)
    with pytest.raises(SpecError, match=f"{name} cannot take it"):
        spec_of(name, **{"value_clip": 1} if base == "ppg" else {"rnd": True})


def test_a_subclass_of_agent_takes_losses_and_gives_equal_bits():
    runs = []
    for seed in range(2):
        torch.manual_seed(seed)
        runs.append(trained("idea:Reinforce", losses="idea:size"))
    assert_same_arrays(*(run.agent.state() for run in runs))
    assert runs[0].rows[0]["idea:size"] > 0


def test_its_spec_and_its_policy_need_no_code(leave_code):
    run = trained("idea:Penalised", Beta=2)
    spec, file = run.task.spec, run.policy_file()
    leave_code()
    assert stored_spec(spec.to_dict()) == amend(spec, []) == spec
    changed = amend(spec, ["algorithm.Beta=3", "algorithm.sizes=[4]"]).algorithm
    assert (changed.Beta, changed.sizes) == (3, [4])
    assert_same_arrays(policy_from_bytes(file).weights(), run.network.weights())
    with pytest.raises(SpecError, match="cannot change once"):
        amend(spec, {"algorithm.name": "idea:Further"})


def test_a_policy_of_its_own_is_imported_only_where_code_may_run(leave_code):
    options = spec_of("idea:Table", LAKE, step_size=0.5).to_dict()["algorithm"]
    assert registry.implementation(policy_path(options)).__name__ == "TablePolicy"
    leave_code()
    with pytest.raises(CodeError, match="would import idea"):
        registry.implementation(policy_path(options))


def test_a_subclass_of_base_agent_learns_with_no_network(tmp_path):
    algorithm = {"name": "idea:Table", "step_size": 0.5, "epsilon": 0.5, "reward": "raw"}
    status = run_serial({"env": LAKE, "algorithm": algorithm, "steps": 8192}, tmp_path)
    assert status.state == "succeeded", status.error
    header, weights = POLICY_FORMAT.loads(Path(status.policy).read_bytes())
    assert header["policy"] == "own" and np.argmax(weights["q"][14]) == 2
    assert metrics(status)[-1]["q_error"] >= 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("idea:Penalised", {"Bet": 1}, "algorithm.Bet: unknown key; did you mean 'Beta'"),
        ("idea:Further", {}, "algorithm.depth: this field is required"),
        ("idea:Reinforce", {"clip_range": 1}, "algorithm.clip_range: unknown key"),
        ("idea:PPOSpec", {}, "is a spec class"),
        ("idea:size", {}, "must be a subclass of an agent"),
        ("idea:Idle", {}, "needs a method update"),
        ("idea:Blind", {}, "must set policy_class"),
        ("idea:Twice", {}, "read self.spec.gamma"),
        ("idea:Shadow", {}, "cannot have an option 'budget'"),
    ],
)
def test_a_mistake_is_refused_at_submission(name, options, message):
    with pytest.raises(SpecError, match=message):
        spec_of(name, **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("idea:Loner", {"losses": "idea:size"}, "idea:Loner leaves out idea:size"),
        ("idea:Loner", {"bonuses": "idea:ones"}, "idea:Loner leaves out idea:ones"),
        ("idea:Silent", {}, "must return a dict"),
    ],
)
def test_what_an_update_leaves_out_is_named(name, options, message):
    with pytest.raises(CodeError, match=message):
        trained(name, **options)
