"""Bonuses and auxiliary losses: their arithmetic, and that each has its effect."""

import math
from functools import cache

import gymnasium
import numpy as np
import pytest
import torch

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.parts import augmentations
from levelfleet.algorithms.parts.bisimulation.part import bisimulation_loss
from levelfleet.algorithms.parts.clustering.part import prediction_loss, sinkhorn
from tests.helpers import one_torch_thread  # noqa: F401
from tests.toys import Training

FISH = {"id": "procgen/starpilot", "max_episode_steps": 20}
TINY = {"name": "mlp", "pool": 4, "hidden": 32, "center": True}
PPO = {"envs": 4, "rollout": 32, "epochs": 1, "minibatches": 1, "learning_rate": 1e-3}
QUICK = {"envs": 16, "rollout": 32, "epochs": 3, "minibatches": 2, "learning_rate": 3e-3}


@cache
def unrolls():
    return Training(FISH, PPO, {"name": "mlp", "pool": 8}).play()


def begun(training, batch=None):
    """The agent's one part, ready to give its terms for the shared batch."""
    (part,), batch = training.agent.parts, batch or Batch(unrolls())
    training.agent.engine.load(batch)
    part.begin_update(batch, 0, np.random.default_rng(0))
    return part, batch


def metrics_of(part):
    return part.engine.backward(part.terms(rng := np.random.default_rng(0)), rng)


@pytest.mark.parametrize(
    ("name", "part", "metric"),
    [
        ("ppo_curl", "curl", "curl_loss"),
        ("drac", "drac", "drac_loss"),
        ("ppo_ctrl", "clustering", "prediction_loss"),
        ("ppo_goal", "clustering", "prediction_loss"),
        ("ppg_ssl", "clustering", "cluster_loss"),
        ("ppg_cluster", "clustering", "cluster_loss"),
        ("ppo_bisimulation", "bisimulation", "bisimulation_loss"),
    ],
)
def test_a_loss_falls_and_shapes_the_encoder_only_if_it_has_weight(name, part, metric):
    def trained(weight):
        options = PPO | {"name": name, part: {"weight": weight}}
        training = Training(FISH, options | ({"value_epochs": 1} if "ppg" in name else {}), TINY)
        losses = [training.learn(unrolls())[metric] for _ in range(25)]
        return np.mean(losses[-5:]), next(training.network.encoder.parameters())

    (on, shaped), (off, plain) = trained(10), trained(0)
    assert on < 0.98 * off and not torch.equal(shaped, plain)


@pytest.mark.slow
def test_rnd_opens_a_lock_that_plain_ppo_never_does():
    env = {"id": "gym/Lock-v0", "options": {"length": 14}}
    curious = Training(env, QUICK | {"name": "ppo_rnd", "rnd": {"batch": 128}}).run(80, until=0.5)
    plain = Training(env, QUICK).run(len(curious.rows))
    assert curious.score >= 0.5 and not any(map(any, plain.returns))


@pytest.mark.parametrize("name", ["ppg", "a2c", "impala"])
def test_a_bonus_moves_other_agents_too(name):
    def policy_head(weight, has_bonus=True):
        options = {"name": name, "envs": 8, "rollout": 8, "rnd": {"weight": weight}}
        training = Training("gym/Lock-v0", options)
        (part,) = training.agent.parts
        part.terms = lambda rng: []  # its losses would move the policy too, through the encoder
        if not has_bonus:
            part.reshape = lambda advantages: advantages
        return training.run(1).network.policy.weight

    control = policy_head(1, has_bonus=False)
    assert torch.equal(policy_head(0), control) and not torch.allclose(policy_head(1), control)


def test_rnds_bonus_and_advantages_equal_a_naive_version():
    part, batch = begun(Training(FISH, PPO | {"rnd": {"gamma": 0.9}}, TINY))
    network = part.engine.network
    stacks = torch.tensor(batch.stacks_of(batch.observations.ravel()))
    with torch.no_grad():
        pixels = network.scaled(stacks).view(4, 33, 3, 16, 16)[:, 1:].flatten(0, 1)
        white = ((pixels - pixels.mean(0)) / (pixels.var(0, correction=0) + 1e-8).sqrt()).clip(
            -5, 5
        )
        bonus = ((part.predictor(white) - part.target(white)) ** 2).mean(1).view(4, 32)
        values = part.value(network.embed(stacks)).view(4, 33)
    bonus = bonus - bonus.mean()
    returns = [sum(0.9**k * bonus[:, t - k] for k in range(t + 1)) for t in range(32)]
    rewards = bonus / torch.stack(returns).std(correction=0)
    errors = rewards + 0.9 * values[:, 1:] - values[:, :-1]  # on through the episodes' ends
    expected = [sum(0.855**k * errors[:, t + k] for k in range(32 - t)) for t in range(32)]
    torch.testing.assert_close(part.advantages, torch.stack(expected, 1), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_diayns_skills_can_be_told_apart_by_where_they_go():
    def spread(weight):
        diayn = {"skills": 3, "weight": weight, "task_weight": 0, "gamma": 0.8}
        training = Training("gym/Plane-v0", QUICK | {"diayn": diayn}).run(15)
        policy, env, ends = training.policy(), gymnasium.make("Plane-v0"), []
        for policy.skill in range(3):
            place = env.reset()[0]
            for _ in range(8):
                place = env.step(policy.act(place[None], greedy=True)[0])[0]
            ends.append(place)
        return torch.pdist(torch.tensor(np.array(ends))).min(), training.rows[-1]["diayn_accuracy"]

    (apart, accuracy), (together, guessed) = spread(1), spread(0)
    assert apart > 1.5 > 0.5 > together and accuracy > 0.7 > 0.5 > guessed


def test_diayns_bonus_is_the_log_of_how_much_better_than_chance_a_skill_is_guessed():
    training = Training("gym/Plane-v0", {"rollout": 16, "diayn": {"skills": 2}})
    part, batch = begun(training, Batch(training.play()))
    part.classifier[-1].weight.data[:], part.classifier[-1].bias.data = (
        0,
        torch.tensor([0.8, 0.2]).log(),
    )
    expected = np.log([1.6, 0.4])[batch["skills"]] * ~batch["first"][:, 1:]
    np.testing.assert_allclose(part.measure(torch.zeros(8, 17, 64)).detach(), expected, atol=1e-6)
    changes = np.diff(batch["skills"]) != 0
    assert changes.any() and not (changes & ~batch["first"][:, 1:-1]).any()


def test_curls_loss_is_a_cross_entropy_over_keys_that_follow_the_encoder(monkeypatch):
    monkeypatch.setattr("levelfleet.algorithms.parts.curl.part.zoom", lambda stacks, rng: stacks)
    part, batch = begun(Training(FISH, PPO | {"curl": {"momentum": 0.75, "batch": 999}}, TINY))
    network = part.engine.network
    network.encoder[1].bias.data += 5  # as if loaded
    metrics_of(part)
    start = network.encoder[1].bias.detach().clone()
    network.encoder[1].bias.data += 1
    loss = metrics_of(part)["curl_loss"]
    torch.testing.assert_close(part.keys[1].bias, start + 0.25)
    inputs = network.prepare(torch.tensor(batch.frames.gather(batch.stacks)))
    odds = (network.encoder(inputs) @ part.bilinear @ part.keys(inputs).T).exp()
    assert loss == pytest.approx(-(odds.diag() / odds.sum(1)).log().mean().item(), rel=1e-4)


def test_dracs_loss_is_the_kl_and_half_the_squared_change_of_value(monkeypatch):
    monkeypatch.setattr(augmentations, "crop", lambda stacks, rng: 255 - stacks)
    part, batch = begun(Training(FISH, PPO | {"drac": True}, TINY))
    network, stacks = part.engine.network, torch.tensor(batch.stacks_of(batch.observations.ravel()))
    network.policy.weight.data *= 100
    (logits, values), (changed, moved) = network(stacks), network(255 - stacks)
    kl = (logits.softmax(1) * (logits.softmax(1) / changed.softmax(1)).log()).sum(1)
    expected = (kl + (values - moved) ** 2 / 2).mean().item()
    assert metrics_of(part)["drac_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("augment", [augmentations.crop, augmentations.zoom, augmentations.color])
def test_an_augmentation_differs_between_stacks_and_not_within_one(augment):
    stacks = np.tile(unrolls()[0].arrays["frames"][1], (6, 2, 1, 1, 1))
    changed = augment(stacks, np.random.default_rng(0))
    assert (changed.shape, changed.dtype) == (stacks.shape, stacks.dtype)
    assert np.array_equal(changed[:, 0], changed[:, 1]) and len(np.unique(changed, axis=0)) == 6


def test_sinkhorn_equals_a_naive_version_and_fills_prototypes_evenly():
    scores = np.random.default_rng(0).normal(size=(12, 4)) + np.array([5, 0, 0, 0])
    codes = np.exp(scores)
    for _ in range(3):
        codes /= codes.sum(axis=0)
        codes /= codes.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(sinkhorn(torch.tensor(scores), 3), codes)
    np.testing.assert_allclose(sinkhorn(torch.tensor(scores), 50).sum(0), 3, rtol=1e-4)


@pytest.mark.parametrize("predict", ["nearest", "next_cluster"])
def test_clips_predict_their_most_similar_neighbours(predict):
    options = {"prototypes": 4, "predict": predict, "neighbours": 1, "temperature": 0.01}
    part, _ = begun(Training(FISH, PPO | {"clustering": options}, TINY))
    angles = torch.tensor([0, 0.6, 2, 3])
    clips = torch.nn.functional.pad(torch.stack([angles.cos(), angles.sin()], dim=1), (0, 126))
    part.prototypes.data, part.predict = clips, torch.nn.Identity()
    found = part.losses(clips)
    assert found["cluster_loss"].item() == pytest.approx(0, abs=1e-4)
    assert found["prediction_loss"].item() == pytest.approx(2 - math.cos(0.6) - math.cos(1))
    assert prediction_loss(torch.tensor([3.0, 0]), torch.tensor([-1.0, 0])) == 4


def test_no_clip_crosses_the_end_of_an_episode():
    batch = Batch(unrolls())
    whole = [
        [e, t] for e in range(4) for t in range(23) if not batch["first"][e, t + 1 : t + 10].any()
    ]
    assert batch.clip_starts(10).tolist() == whole and len(whole) < 4 * 23


def test_the_bisimulation_loss_by_hand():
    """Huber distances of 2.5 and 0.125, and futures that lie 5 apart."""
    columns = ([[0.0], [3]], [0.0, 0.5], [[0.0], [3]], [[1.0], [5]])
    assert bisimulation_loss(*map(torch.tensor, columns), 0.1) == (2.5 - 0.125 - 0.5) ** 2
