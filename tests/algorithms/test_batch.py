"""The search for repeated frames, and how a minibatch is cut."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import xxhash

from benchmarks.synthetic import synthetic_unrolls
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine.micro_batches import passes_per_micro_batch
from levelfleet.algorithms.engine.optimizers import RMSprop
from tests.algorithms.test_updates import MAZE, gradient, make_agent, relative_error, update
from tests.helpers import make_task, one_torch_thread, roll_out  # noqa: F401


@pytest.fixture
def hashed(monkeypatch):
    frames, digest = [], xxhash.xxh3_128_digest
    monkeypatch.setattr(xxhash, "xxh3_128_digest", lambda data: frames.append(1) or digest(data))
    return frames


def seen(unrolls):
    return np.concatenate([each.arrays["frames"][each.arrays["stacks"]] for each in unrolls])


def test_frames_that_do_not_repeat_are_only_sampled(hashed):
    unrolls = synthetic_unrolls(make_task("procgen/starpilot", slots=4, shards=4, rollout=256))
    batch = Batch(unrolls)
    assert len(hashed) < 0.1 * len(batch.frames)
    assert np.array_equal(batch.observations.ravel(), np.arange(16 * 257))
    mixed = np.random.default_rng(0).permutation(16 * 257)[:99]
    assert np.array_equal(batch.stacks_of(mixed), seen(unrolls).reshape(-1, 1, 64, 64, 3)[mixed])


def test_a_maze_is_merged_unless_shapes_must_be_fixed(hashed):
    unrolls = roll_out(make_task(MAZE, rollout=32), count=2)
    hashed.clear()
    dense = Batch(unrolls, merges=False)
    assert not hashed
    merged = Batch(unrolls)
    stacks = seen(unrolls)
    for batch in (dense, merged):
        assert np.array_equal(batch.stacks_of(batch.observations), stacks)
    assert len(merged.stacks) == len(dense.distinct) < 0.5 * len(dense.stacks)
    assert np.array_equal(dense.identities[dense.observations], merged.observations)


def test_repeats_that_lie_far_apart_are_found():
    task = make_task("procgen/maze", slots=4, shards=4, rollout=64)
    *unrolls, last = synthetic_unrolls(task)
    unrolls.append(replace(last, arrays=unrolls[0].arrays))
    assert len(Batch(unrolls).frames) == 12 * 65


def test_novelty_sees_repeats_in_a_batch_that_was_not_merged():
    task = make_task(MAZE, rollout=16, novelty=1.0, reward="raw")
    agent, unrolls = make_agent(task), roll_out(task)
    rewards = agent.rewards(Batch(unrolls, merges=False))
    assert rewards.std() > 0.05 and np.array_equal(rewards, agent.rewards(Batch(unrolls)))


def test_a_light_encoder_shares_one_loss_among_micro_batches_and_keeps_its_gradient():
    networks = ("nature", "mlp", {"name": "mlp", "pool": 8})
    tasks = [make_task(MAZE, rollout=12, shards=2, network=each) for each in networks]
    assert [passes_per_micro_batch(task.new_network()) for task in tasks] == [1, 1, 8]
    cut, whole = (make_agent(tasks[2], micro_batch=size) for size in (2, 128))
    update(cut), update(whole)
    assert relative_error(gradient(cut), gradient(whole)) < 1e-4


@pytest.mark.parametrize("centered", [False, True])
def test_rmsprop_steps_as_torchs_does(centered):
    ours, theirs = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    options = {"alpha": 0.9, "eps": 0.01, "centered": centered}
    optimizers = RMSprop([ours], **options), torch.optim.RMSprop([theirs], 0.1, **options)
    optimizers[0].param_groups[0]["lr"] = torch.tensor(0.1)
    for each in torch.randn(4, 5, generator=torch.Generator().manual_seed(0)):
        ours.grad = theirs.grad = each
        optimizers[0].step(), optimizers[1].step()
    torch.testing.assert_close(ours, theirs)
    assert optimizers[0].state[ours].keys() == optimizers[1].state[theirs].keys() - {"step"}
