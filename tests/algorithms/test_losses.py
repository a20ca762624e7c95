"""A loss has the size that its spec says, beside any agent, and a wrong shape is refused."""

import numpy as np
import pytest
import torch

from levelfleet import load_spec
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.core.errors import TaskError
from levelfleet.spec.agents import AgentSpec
from tests.helpers import (
    AGENTS,
    one_torch_thread,  # noqa: F401
)
from tests.toys import SMALLEST, Training

POLE = "gym/CartPole-v1"
TAKE_PARTS = sorted(
    name
    for name, section in AGENTS.items()
    if issubclass(section, AgentSpec) and "parts" not in section.refuses
)


def small(name, **options):
    fields = AGENTS[name].model_fields
    sizes = {key: value for key, value in (SMALLEST | {"minibatches": 1}).items() if key in fields}
    return sizes | {"name": name} | options


class FirstStep(Exception):
    pass


def first_gradient(training, unrolls):
    """Of the network, before it is clipped."""
    engine = training.agent.engine
    backward = engine.backward

    def stop_after(*arguments):
        backward(*arguments)
        raise FirstStep

    engine.backward = stop_after
    with pytest.raises(FirstStep):
        training.learn(unrolls)
    return torch.cat(
        [p.grad.flatten() for p in training.network.parameters() if p.grad is not None]
    )


class EntropyBonus(Part):
    def terms(self, rng):
        network, steps = self.engine.network, self.batch.observations[:, :-1].ravel()

        def loss(indices, features):
            entropy = torch.distributions.Categorical(logits=network.heads(features)[0]).entropy()
            return -entropy.sum() / len(steps), {}

        return [Term(steps, loss)]


@pytest.mark.parametrize("name", [n for n in TAKE_PARTS if n not in ("bc", "dqn", "pqn")])
def test_a_part_of_weight_1_pulls_as_hard_as_a_term_of_the_agents_own_loss(name):
    def gradient(entropy, has_part=False):
        training = Training(POLE, small(name, entropy=entropy))
        training.network.policy.weight.data *= 100
        training.agent.parts += [EntropyBonus(None, training.agent.engine, None)] * has_part
        return first_gradient(training, training.play())

    plain = gradient(0)
    own, parts = gradient(1) - plain, gradient(0, has_part=True) - plain
    assert (parts - own).norm() / own.norm() < 1e-3


def test_a_part_that_repeats_dqns_loss_doubles_its_gradient():
    class Again(Part):
        def terms(self, rng):
            def loss(indices, features):
                q = agent.network.heads(features)[0][:, agent.buffer.columns["choices"][0]]
                return 0.5 * (q - target).square().mean(), {}

            target = agent.targets(agent.transitions(np.zeros(1, int), np.ones(1)))
            return [Term(np.zeros(1, int), loss, agent.buffer)]

    found = []
    for count in range(2):
        training = Training(POLE, small("dqn", dueling=False))
        agent = training.agent
        agent.parts += [Again(None, agent.engine, None)] * count
        agent.buffer.draw = lambda shape, rng: (np.zeros(shape, int), np.ones(shape))
        found.append(first_gradient(training, training.play()))
    torch.testing.assert_close(found[1], 2 * found[0])


@pytest.mark.parametrize("part", ["rnd", "diayn"])
def test_a_bonus_of_weight_0_leaves_the_gradient_alone(part):
    bonus = Training(POLE, small("ppo", **{part: {"weight": 0}}))
    if bonus.network.skills:  # they are part of the policy, and not of the loss
        bonus.network.skills.weight.data.zero_()
    unrolls = bonus.play()
    plain = Training(POLE, small("ppo"))
    found, expected = first_gradient(bonus, unrolls), first_gradient(plain, unrolls)
    torch.testing.assert_close(found[: len(expected)], expected, atol=1e-5, rtol=1e-3)
    assert not any(p.grad.any() for p in bonus.agent.layers.parameters() if p.requires_grad)


def test_the_returns_of_a_lasting_bonus_are_of_unit_size():
    training = Training(POLE, small("ppo", rnd={"gamma": 0.9}))
    (part,), batch = training.agent.parts, Batch(training.play())
    part.batch, bonuses = batch, torch.tensor([[1.0], [1], [-1], [-1]]).expand(4, 16)
    rewards = [part._scaled(bonuses) for _ in range(100)][-1]
    torch.testing.assert_close(rewards / (1 - 0.9), bonuses, atol=0.01, rtol=0)


@pytest.mark.parametrize("core", [None, "gru"])
@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda errors: (errors.mean(), {}), r"the loss has shape \(\).* leave out its mean"),
        (lambda errors: (errors[..., None] * errors[..., None, :], {}), "shapes that broadcast"),
        (lambda errors: (errors, {"error": errors.mean()}), r"the metric 'error' has shape \(\)"),
    ],
)
def test_a_loss_must_give_one_value_for_each_step(core, returned, message):
    training = Training(POLE, small("ppo"), {"core": core})
    agent = training.agent
    agent.loss = lambda _, old, features: returned(agent.network.heads(features)[1])
    with pytest.raises(TaskError, match=message):
        training.run(1)


def test_a_column_must_have_a_row_for_each_sample():
    training = Training(POLE, small("ppo"))
    training.agent.engine.load(batch := Batch(training.play()))
    with pytest.raises(TaskError, match=r"'weights' has shape \(68,\), but needs 64 rows"):
        training.agent.samples(batch, 0.95).adding(weights=torch.ones(68))


@pytest.mark.parametrize(("written", "expected"), [("false", 0.5), (0, 0.5), (None, 0.5 * 1.8**2)])
def test_value_clip_can_be_turned_off(written, expected):
    spec = load_spec({"env": POLE}, [] if written is None else [f"algorithm.value_clip={written}"])
    agent = Training(POLE, spec.to_dict()["algorithm"]).agent
    old = {"values": torch.zeros(1), "targets": torch.full((1,), 2.0)}
    assert agent.value_loss(0.0, old, torch.ones(1)).item() == pytest.approx(expected)


def test_trpo_turns_tf32_off_for_its_own_probe_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    training, seen = Training(POLE, small("trpo")), []
    product = training.agent.fisher_product
    training.agent.fisher_product = lambda *given: (
        seen.append(torch.backends.cudnn.allow_tf32) or product(*given)
    )
    training.run(1)
    assert seen and not any(seen) and torch.backends.cudnn.allow_tf32
