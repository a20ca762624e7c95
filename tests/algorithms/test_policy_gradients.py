"""Each policy-gradient agent does what sets it apart."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.es.agent import centred_ranks, fitness, noise
from levelfleet.algorithms.trpo.agent import conjugate_gradient
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.jobs.evaluate.adapting import adapt
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.playing import play
from tests.helpers import assert_same_arrays, one_torch_thread, policy_of  # noqa: F401
from tests.toys import Training

POLE = "gym/CartPole-v1"
PLANE = {"id": "gym/Plane-v0", "options": {"goal": [1, -1]}}
SMALL = {"envs": 8, "rollout": 16, "learning_rate": 3e-3}


def seen_in(unrolls):
    parts = [u.arrays["frames"][u.arrays["stacks"][:, :-1]] for u in unrolls]
    return torch.tensor(np.concatenate(parts)).flatten(0, 1)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def kl_between(old, new, stacks):
    return kl_divergence(*(Categorical(logits=n(stacks)[0]) for n in (old, new))).mean()


@pytest.mark.parametrize("name", ["ppo", "a2c", "trpo", "ppg", "daac", "impala"])
def test_each_learns_continuous_actions(name):
    options = {"name": name, "batch_envs": 8} if name == "impala" else {"name": name}
    options |= {"epochs": 2, "minibatches": 2} if name not in ("a2c", "impala") else {}
    training = Training(PLANE, SMALL | options | {"gamma": 0.8}).run(150, until=-6)
    assert np.mean(training.returns[0]) < -10 and training.score >= -6


def test_a2c_follows_the_plain_gradient_of_n_step_returns():
    options = {"name": "a2c", "envs": 2, "rollout": 5, "reward": "raw", "max_grad_norm": 1e9}
    training = Training(POLE, options | {"gamma": 0.5, "entropy": 0.1})
    unrolls, plain = training.play(), deepcopy(training.network)
    batch = Batch(unrolls)
    logits, values = plain(torch.tensor(batch.stacks_of(batch.observations.ravel())))
    policy, values = Categorical(logits=logits.view(2, 6, 2)[:, :5]), values.view(2, 6)
    ahead = torch.arange(5, 0, -1)  # the pole stands that long, and each step pays 1
    errors = 2 * (1 - 0.5**ahead) + 0.5**ahead * values[:, 5:].detach() - values[:, :5]
    log_probs = policy.log_prob(torch.tensor(batch["actions"]))
    (-errors.detach() * log_probs + 0.25 * errors**2 - 0.1 * policy.entropy()).mean().backward()
    training.learn(unrolls)
    ours, theirs = (flat(p.grad for p in n.parameters()) for n in (training.network, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


def test_epsilon_acts_at_random_and_records_the_true_chances():
    training = Training(POLE, {"epsilon": 0.3, "rollout": 200})
    training.network.policy.bias.data = torch.tensor([20.0, 0.0])
    batch = Batch(training.play())
    assert batch["actions"].mean() == pytest.approx(0.15, abs=0.03)
    np.testing.assert_allclose(np.exp(batch["log_probs"]), 0.85 - 0.7 * batch["actions"], 1e-4)


@pytest.mark.parametrize("max_kl", [0.002, 0.05])
def test_trpo_uses_its_trust_region_and_never_leaves_it(max_kl):
    training, kls = Training(POLE, SMALL | {"name": "trpo", "max_kl": max_kl, "epochs": 1}), []
    for _ in range(5):
        unrolls, before = training.play(), deepcopy(training.network)
        training.learn(unrolls)
        kls.append(kl_between(before, training.network, seen_in(unrolls)).item())
    assert max(kls) <= 1.001 * max_kl and np.median(kls) > 0.25 * max_kl


def test_trpos_fisher_product_is_the_exact_one():
    training = Training(POLE, SMALL | {"name": "trpo", "damping": 0}).run(2)
    agent, network, unrolls = training.agent, training.network, training.play()
    agent.engine.load(batch := Batch(unrolls))
    samples = agent.samples(batch, 0.9)
    parameters = network.policy_and_value_parameters()[0]
    vector = torch.tensor(np.random.default_rng(0).normal(size=len(flat(parameters)))).float()
    kl = kl_between(deepcopy(network).requires_grad_(False), network, seen_in(unrolls))
    slope = torch.cat([g.flatten() for g in torch.autograd.grad(kl, parameters, create_graph=True)])
    exact = flat(torch.autograd.grad(slope @ vector, parameters))
    samples = samples.adding(outputs=samples.policy_outputs())
    ours = agent.fisher_product(samples, np.random.default_rng(0), vector)
    assert (ours - exact).norm() < 0.01 * exact.norm()


def test_conjugate_gradient_solves_a_linear_system():
    matrix = torch.tensor([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]])
    solution = conjugate_gradient(matrix.mv, torch.tensor([6.0, 10, 8]), 3)
    torch.testing.assert_close(solution, torch.tensor([1.0, 2, 3]))


def test_ppgs_auxiliary_phase_teaches_values_to_the_policy_and_holds_it_still():
    def after_a_phase(**options):
        training = Training(POLE, SMALL | {"name": "ppg", "policy_updates": 3} | options).run(2)
        assert len(training.agent.store) == 16 and "aux_kl" not in training.rows[-1]
        unrolls = training.play()
        training.learn(unrolls)
        assert not training.agent.store
        stacks, network = seen_in(unrolls), training.network
        guesses = training.agent.layers["aux_value"](network.embed(stacks))[:, 0]
        return network, stacks, (guesses - network(stacks)[1]).square().mean()

    without, stacks, untaught = after_a_phase(aux_epochs=0)
    (held, _, taught), (loose, *_) = after_a_phase(clone_coef=10), after_a_phase(clone_coef=0)
    assert taught < 0.2 * untaught
    assert kl_between(without, held, stacks) < 0.2 * kl_between(without, loose, stacks)


def test_ppgs_store_gives_back_the_frames_that_it_packed():
    options = {"name": "ppg", "envs": 2, "rollout": 32, "minibatches": 1}
    training = Training(
        {"id": "procgen/bigfish", "frame_stack": 2}, options, {"name": "mlp", "pool": 8}
    )
    row = training.learn(unrolls := training.play())
    samples = training.agent._unpack(training.agent.store)
    assert np.array_equal(samples.source.stacks_of(samples.observations), seen_in(unrolls))
    assert row["store_megabytes"] < 64 * 0.002


def test_daacs_policy_predicts_advantages_and_is_untouched_by_the_value_loss():
    def trained(**options):
        training = Training("gym/Lock-v0", SMALL | {"name": "daac", "entropy": 0} | options)
        unrolls = training.play()
        training.learn(unrolls)
        policy, critic = map(flat, training.network.policy_and_value_parameters())
        return policy, critic, [training.learn(unrolls) for _ in range(3)][-1]["advantage_loss"]

    short, long = trained(value_epochs=1), trained(value_epochs=2)
    assert torch.equal(short[0], long[0]) and not torch.equal(short[1], long[1])
    assert short[2] < trained(value_epochs=1, advantage_coef=0)[2] - 0.05


def test_reptile_adapts_on_one_level_at_a_time_and_moves_the_shared_weights_part_way():
    env, options = (
        {"id": "gym/Lever-v0", "levels": "0-999"},
        SMALL | {"name": "reptile", "inner_updates": 2},
    )
    partly, fully = (Training(env, options | {"meta_rate": rate}) for rate in (0.25, 1))
    start = flat(partly.network.parameters())
    for training in (partly.run(1), fully.run(1)):
        assert torch.equal(flat(training.policy().network.parameters()), start)
    ours, adapted = (flat(t.run(1).policy().network.parameters()) - start for t in (partly, fully))
    torch.testing.assert_close(ours, 0.25 * adapted)
    levels = []
    for _ in range(4):
        fully.learn(unrolls := fully.play())
        levels += np.unique(Batch(unrolls)["levels"]).tolist()
    assert len(levels) == 4 and levels[0] == levels[1] != levels[2] == levels[3]


def test_reptile_plays_each_of_its_levels_evenly():
    options = {"name": "reptile", "envs": 4, "rollout": 2, "inner_levels": 4, "minibatches": 1}
    levels = Batch(Training("gym/Cue-v0", options).play())["levels"]
    assert len(np.unique(levels)) == 4


def test_evaluation_can_adapt_to_a_level_first():
    training = Training("gym/Lever-v0", SMALL | {"name": "reptile"})
    file, env = training.policy_file(), training.task.spec.env

    def score(policy, level):
        episodes = play(policy, env, [Start(level, n) for n in range(60)], PlaySettings())
        return np.mean([played.raw_return for played, _ in episodes])

    for level in (4, 5):
        adapted = adapt(file, env, level, PlaySettings(adapt=6), lambda: None)
        assert score(policy_from_bytes(file), level) < 0.55 < 0.75 < score(adapted, level)


def test_es_scores_whole_episodes_and_ranks_ties_alike():
    ended = np.array([[0, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)
    assert fitness(np.array([[1, 2, 3, 4, 50], [1, 1, 1, 1, 1]]), ended).tolist() == [5, 5]
    assert centred_ranks(np.array([7, 1, 7, 9, 3])).tolist() == [0.125, -0.5, 0.125, 0.5, -0.25]


def test_es_gets_no_frames_and_rebuilds_each_members_weights_from_its_seed():
    options = {"name": "es", "envs": 6, "rollout": 8, "sigma": 0.1, "weight_decay": 0}
    training = Training(PLANE, options, {"hidden": 4})
    unrolls, centre = training.play(), training.network.weights()
    assert all(u.arrays["frames"].shape[0] == 1 and not u.arrays["frames"].any() for u in unrolls)
    expected, scores = 0, np.array([u.arrays["rewards"].sum() for u in unrolls])
    for unroll, rank in zip(unrolls, scores.argsort().argsort() / 5 - 0.5, strict=True):
        offsets = noise(training.network, int(unroll.arrays["seeds"][0, 0]))
        sign, member = (-1) ** unroll.shard, deepcopy(training.network)
        member.load_weights({name: centre[name] + sign * 0.1 * offsets[name] for name in centre})
        played = play(
            policy_of(training.task, member), training.task.spec.env, [Start(0, 0)], PlaySettings()
        )[0][0]
        assert played.raw_return == pytest.approx(scores[unroll.shard], rel=1e-4)
        expected -= rank * sign * offsets["policy.bias"] / (6 * 0.1)
    training.learn(unrolls)
    np.testing.assert_allclose(training.network.policy.bias.grad, expected, atol=1e-5)


def test_es_keeps_its_weights_while_all_members_tie():
    training = Training("gym/Plane-v0", {"name": "es", "envs": 4, "rollout": 2})
    start = flat(training.network.parameters())
    torch.testing.assert_close(flat(training.run(3).network.parameters()), start, rtol=1e-3, atol=0)


def test_es_learns():
    training = Training(PLANE, {"name": "es", "envs": 16, "rollout": 8}, {"hidden": 8})
    assert training.run(60, until=-5).score >= -5


@pytest.mark.parametrize(
    "name", ["a2c", "trpo", "daac", "reptile", "es", "ppo_rnd", "ppo_diayn", "ppo_goal"]
)
def test_a_restored_agent_goes_on_bit_for_bit(name):
    options = {"name": name, "envs": 4, "rollout": 8}
    options |= {} if name in ("a2c", "es") else {"epochs": 1, "minibatches": 2}
    first, second = (Training(PLANE, options, {"hidden": 8}) for _ in range(2))
    first.run(3)
    second.agent.load_state(first.agent.state())
    second.rows, unrolls = list(first.rows), first.play()
    first.learn(unrolls), second.learn(unrolls)
    assert_same_arrays(first.agent.state(), second.agent.state())
