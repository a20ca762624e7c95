"""The fast path against a plain one that shares no code with it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.distributions import Categorical
from torch.nn import functional as F

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Term
from levelfleet.algorithms.rewards import RewardShaper, novelty
from levelfleet.core.formats.tensors import TensorFormat
from levelfleet.core.spaces import Spaces
from levelfleet.core.unroll import ShardPosition
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.spec.networks import resolve_network
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task
from tests.helpers import (
    assert_same_arrays,
    make_network,
    make_task,
    one_torch_thread,  # noqa: F401
    roll_out,
)

AGENTS = ["ppo", "appo", "impala"]
MAZE = {"id": "procgen/maze", "levels": [1, 2], "frame_stack": 2, "max_episode_steps": 5}


def maze_task(name, network="nature", **options):
    options = {"reward": "raw", "max_grad_norm": 1e9, "gamma": 0.9, "entropy": 0.05} | options
    return make_task(MAZE, rollout=12, shards=2, network=network, name=name, **options)


@cache
def maze_unrolls():
    """Real frames, with rewards, endings and an acting policy that reach every branch."""
    rng, unrolls = np.random.default_rng(0), []
    for shard in range(2):
        (unroll,) = roll_out(maze_task("ppo"), shard=shard)
        arrays = {name: array.copy() for name, array in unroll.arrays.items()}
        for name, spread in (("rewards", 1), ("values", 0.4), ("log_probs", 0.3)):
            arrays[name] += rng.normal(0, spread, (2, 12)).astype(np.float32)
        arrays["log_probs"][0, :4] -= 4  # beyond APPO's ratio limit
        arrays["first"][0, 3] = arrays["life_lost"][1, 1] = arrays["life_lost"][1, 4] = True
        unrolls.append(replace(unroll, arrays=arrays))
    return unrolls


def make_agent(task, seed=0, threads=1, micro_batch=5):
    resources = task.spec.resources.model_copy(update={"micro_batch": micro_batch})
    task = Task(task.spec.model_copy(update={"resources": resources}))
    agent = Trainer(task, None, lambda: None, device="cpu", threads=threads).agent
    agent.start_from(make_network(task, seed).weights())
    return agent


def update(agent, seed=0, progress=0.0):
    batch = Batch(maze_unrolls())
    agent.engine.load(batch)
    metrics = agent.update(batch, progress, np.random.default_rng(seed))
    agent.drop_batch()
    return metrics


def gradient(agent):
    return torch.cat([p.grad.cpu().flatten() for p in agent.network.parameters()])


def relative_error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def plain_forward(network, parameters, stacks):
    """NCHW, float64, and every observation through the encoder."""
    weights = iter(parameters)

    def layer(function, x, **options):
        return function(x, next(weights), next(weights), **options)

    planes = np.concatenate([stacks[:, i] for i in range(stacks.shape[1])], axis=-1)
    x = torch.tensor(np.ascontiguousarray(planes.transpose(0, 3, 1, 2)) / 255)
    if network == "nature":
        for stride in (4, 2, 1):
            x = layer(F.conv2d, x, stride=stride).relu()
    else:
        for _ in range(3):
            x = F.max_pool2d(layer(F.conv2d, x, padding=1), 3, 2, 1)
            for _ in range(2):
                inner = layer(F.conv2d, x.relu(), padding=1)
                x = x + layer(F.conv2d, inner.relu(), padding=1)
    x = layer(F.linear, x.relu().movedim(1, -1).flatten(1)).relu()
    return layer(F.linear, x), layer(F.linear, x)[:, 0]


def plain_loss(name, forward, bootstrap):
    def column(get):
        return np.concatenate([get(unroll.arrays) for unroll in maze_unrolls()])

    def tensor(key):
        return torch.tensor(column(lambda arrays: arrays[key]))

    logits, values = forward(column(lambda a: a["frames"][a["stacks"].reshape(-1, 2)]))
    policy, values = Categorical(logits=logits.view(4, 13, 15)[:, :12]), values.view(4, 13)
    log_probs, entropy = policy.log_prob(tensor("actions")), policy.entropy()
    ratios, rewards = (log_probs - tensor("log_probs")).exp(), tensor("rewards").double()
    lost = tensor("life_lost")
    if bootstrap:
        beyond = forward(column(lambda a: a["frames"][a["final_stacks"]]))[1].detach()
        for (env, t), value in zip(tensor("truncated").nonzero(), beyond, strict=True):
            rewards[env, t] += 0 if lost[env, t] else 0.9 * value
    gammas = 0.9 * (~tensor("first")[:, 1:] & ~lost).double()

    if name == "impala":
        v, rhos = values.detach(), ratios.detach().clamp(max=1)
        targets = v.clone()
        for t in reversed(range(12)):
            step = rewards[:, t] + gammas[:, t] * v[:, t + 1] - v[:, t]
            targets[:, t] += rhos[:, t] * (step + gammas[:, t] * (targets - v)[:, t + 1])
        gains = rhos * (rewards + gammas * targets[:, 1:] - v[:, :12])
        errors = (targets - values)[:, :12]
        return (-gains * log_probs + 0.25 * errors**2 - 0.05 * entropy).sum()

    old = torch.cat([tensor("values").double(), values.detach()[:, 12:]], dim=1)
    gains = torch.zeros_like(old)
    for t in reversed(range(12)):
        ahead = old[:, t + 1] + 0.95 * gains[:, t + 1]
        gains[:, t] = rewards[:, t] + gammas[:, t] * ahead - old[:, t]
    gains, old, values = gains[:, :12], old[:, :12], values[:, :12]
    targets, gains = gains + old, (gains - gains.mean()) / (gains.std() + 1e-8)
    if name == "appo":
        ratios = ratios.clamp(0.05, 20)
    clipped = ratios.clamp(1 / 1.2 if name == "appo" else 0.8, 1.2)
    near = old + (values - old).clamp(-0.2, 0.2)
    errors = torch.max((values - targets) ** 2, (near - targets) ** 2)
    return (-torch.min(ratios * gains, clipped * gains) + 0.25 * errors - 0.05 * entropy).mean()


@pytest.mark.parametrize(("network", "bootstrap"), [("nature", True), ("impala", False)])
@pytest.mark.parametrize("name", AGENTS)
def test_the_fast_path_gives_the_plain_gradient(name, network, bootstrap):
    assert len(Batch(maze_unrolls()).stacks) < 4 * 13  # some observations repeat
    agent = make_agent(maze_task(name, network, bootstrap_time_limits=bootstrap), threads=2)
    plain = [p.detach().double().contiguous().requires_grad_() for p in agent.network.parameters()]
    plain_loss(name, lambda stacks: plain_forward(network, plain, stacks), bootstrap).backward()
    update(agent)
    agent.engine.close()
    for (label, ours), theirs in zip(agent.network.named_parameters(), plain, strict=True):
        assert relative_error(ours.grad, theirs.grad) < 2e-3, label


def test_the_fused_optimiser_steps_like_plain_adam_at_the_scheduled_rate():
    task = maze_task("ppo", learning_rate={"start": 1e-3, "end": 0}, max_grad_norm=0.01)
    agent = make_agent(task)
    plain = [torch.tensor(p.detach().numpy().copy(order="C")) for p in agent.network.parameters()]
    adam = torch.optim.Adam(plain, lr=2.5e-4, eps=1e-5, foreach=False)
    for _ in range(2):
        update(agent, progress=0.75)
        assert gradient(agent).double().norm().item() == pytest.approx(0.01, rel=1e-2)
        for ours, theirs in zip(agent.network.parameters(), plain, strict=True):
            theirs.grad = ours.grad.contiguous()
        adam.step()
    for ours, theirs in zip(agent.network.parameters(), plain, strict=True):
        torch.testing.assert_close(ours.detach(), theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", AGENTS)
def test_bits_do_not_depend_on_the_thread_count(name):
    states = []
    for threads in (1, 3):
        agent = make_agent(maze_task(name, {"name": "nature", "dropout": 0.2}), threads=threads)
        update(agent, 0), update(agent, 1)
        agent.engine.close()
        states.append(agent.state())
    assert_same_arrays(*states)


@pytest.mark.parametrize(
    ("name", "options"),
    [("ppo", {"epochs": 2, "minibatches": 3}), ("appo", {}), ("impala", {"optimizer": "rmsprop"})],
)
def test_a_restored_agent_goes_on_bit_for_bit(name, options):
    task = maze_task(name, {"name": "nature", "center": True}, reward="normalize", **options)
    agent, restored, file = make_agent(task), make_agent(task, seed=1), TensorFormat("test", 1)
    agent.network.center_on(torch.tensor(Batch(maze_unrolls()).sample_stacks(16)))
    update(agent)
    saved = agent.state()
    data = file.dumps({}, saved)
    restored.load_state(file.loads(data)[1])
    assert_same_arrays(restored.state(), saved)
    update(agent, 1), update(restored, 1)
    assert_same_arrays(restored.state(), agent.state())
    assert_same_arrays(saved, file.loads(data)[1])  # the copy did not move with the agent


def test_a_time_limit_bootstraps_from_the_last_observation_and_an_ending_does_not():
    env = {"id": "gym/CartPole-v1", "max_episode_steps": 18}
    task = make_task(env, rollout=150, network="mlp", reward="raw", gamma=0.9)
    (unroll,), agent = roll_out(task), make_agent(task)
    arrays, batch = unroll.arrays, Batch([unroll])
    agent.engine.load(batch)
    rewards, discounts = (x.numpy() for x in agent.rewards_and_discounts(batch))
    cut, ended = arrays["truncated"], arrays["first"][:, 1:]
    beyond = agent.network(torch.tensor(arrays["frames"][arrays["final_stacks"]]))[1].detach()
    assert cut.any() and (ended & ~cut).any()
    np.testing.assert_allclose(rewards[cut], 1 + 0.9 * beyond.numpy(), atol=1e-5)
    assert (rewards[~cut] == 1).all()
    np.testing.assert_allclose(discounts, 0.9 * ~ended, rtol=1e-6)


def test_unrolls_record_what_the_acting_network_said():
    task = maze_task("ppo")
    arrays = roll_out(task)[0].arrays
    stacks = torch.tensor(arrays["frames"][arrays["stacks"][:, :-1].reshape(-1, 2)])
    with torch.no_grad():
        logits, values = make_network(task)(stacks)
    log_probs = Categorical(logits=logits).log_prob(torch.tensor(arrays["actions"].ravel()))
    np.testing.assert_allclose(arrays["log_probs"].ravel(), log_probs, atol=1e-5)
    np.testing.assert_allclose(arrays["values"].ravel(), values, atol=1e-5)


def test_reward_normalisation_equals_a_naive_version():
    shaper = RewardShaper(make_task("procgen/maze", shards=2, gamma=0.9).spec.algorithm)
    rng, running, seen = np.random.default_rng(0), [0.0] * 4, []
    for envs in ([0, 1], [2, 3], [0, 1, 2, 3], [2, 3]):
        rewards, first = rng.normal(1, 3, (len(envs), 9)), rng.random((len(envs), 9)) < 0.2
        ours = shaper(rewards, first, np.array(envs))
        for t in range(9):
            for row, env in enumerate(envs):
                running[env] = (0 if first[row, t] else 0.9 * running[env]) + rewards[row, t]
                seen.append(running[env])
            expected = np.clip(rewards[:, t] / np.std(seen), -10, 10)
            np.testing.assert_allclose(ours[:, t], expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("reward", "expected"), [("raw", [-6, 0, 1]), ("sign", [-2, 0, 2]), ("clip", [-2, 0, 1])]
)
def test_fixed_reward_shapes_are_scaled_afterwards(reward, expected):
    shaper = RewardShaper(make_task("procgen/maze", reward=reward, reward_scale=2).spec.algorithm)
    shaped = shaper(np.array([[-3, 0, 0.5]]), np.zeros((1, 3), bool), np.array([0]))
    assert shaped.tolist() == [expected]


def test_novelty_favours_rare_observations_and_sums_to_zero():
    np.testing.assert_allclose(novelty(np.array([[5, 5, 5, 5, 2]])), [[-0.1] * 4 + [0.4]], 1e-6)


def test_dropout_drops_its_share_of_features_and_scales_the_rest():
    agent = make_agent(maze_task("ppo", {"name": "mlp", "hidden": 200, "dropout": 0.25}))
    batch, engine, inputs = Batch(maze_unrolls()), agent.engine, []
    engine.load(batch)
    agent.network.value.register_forward_hook(lambda _, given, __: inputs.append(given[0]))
    observations = np.zeros(20, np.int64)
    engine.values(observations)
    term = Term(observations, lambda _, features: (agent.network.value(features).sum(), {}))
    engine.backward([term], np.random.default_rng(0))
    whole, dropped = inputs
    kept = dropped != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(kept[0], kept[1])  # even though the observations are equal
    torch.testing.assert_close(dropped[kept], whole[kept] / 0.75)


def test_centering_gives_the_encoder_inputs_of_zero_mean_and_unit_size():
    network, inputs = make_network(maze_task("ppo", {"name": "nature", "center": True})), []
    stacks = torch.tensor(Batch(maze_unrolls()).sample_stacks(32))
    network.center_on(stacks)
    network.encoder.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    network(stacks)
    assert inputs[0].mean(dim=0).abs().max() < 1e-4
    assert inputs[0].std().item() == pytest.approx(1, abs=1e-3)


def test_the_impala_network_has_the_published_size():
    network = make_network(make_task("procgen/coinrun", network="impala"))
    assert sum(parameter.numel() for parameter in network.parameters()) == 626_256


@pytest.mark.parametrize("shape", [(1, 64, 64, 3), (3, 64, 64, 3), (4, 84, 84, 1), (2, 40, 52, 2)])
def test_the_first_layer_on_patches_equals_the_plain_one(shape):
    network = ActorCritic(resolve_network("nature"), Spaces(shape[1:], "uint8", 3), shape[0])
    # Bytes move as floats, so some of these spell NaNs.
    stacks = torch.tensor(np.random.default_rng(0).choice([0, 1, 127, 128, 255], (3, *shape)))
    plain = network.encoder(network.prepare(stacks.byte()))
    torch.testing.assert_close(network.encode(stacks.byte()), plain)


def test_shards_that_share_a_pass_play_as_they_do_alone():
    task = maze_task("appo")
    actor = Actor(task, lambda: None)
    actor.adopt(0, make_network(task).weights())
    for shard in range(2):
        actor.open(shard, ShardPosition())
    policy, sizes = actor._inference.policy, set()
    choose = policy.choose
    policy.choose = lambda *given: sizes.add(len(given[0])) or choose(*given)
    unrolls = actor.roll_out([0, 1])
    assert sizes == {2 * task.layout.slots}
    for together in unrolls:
        (alone,) = roll_out(task, shard=together.shard)
        for name, array in alone.arrays.items():
            np.testing.assert_allclose(together.arrays[name], array, atol=1e-5)
