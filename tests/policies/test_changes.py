"""Skipping unchanged windows, against the plain layers in float64."""

import numpy as np
import pytest
import torch

from levelfleet.algorithms.batch import Batch
from levelfleet.core.spaces import Spaces
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.changes import convolve_changes
from levelfleet.spec.networks import resolve_network
from tests.algorithms.test_updates import plain_forward, relative_error
from tests.helpers import make_task, one_torch_thread, roll_out  # noqa: F401


def nature(stacks):
    spec = resolve_network({"name": "nature", "hidden": 8})
    network = ActorCritic(spec, Spaces(stacks.shape[2:], "uint8", 3), stacks.shape[1])
    with torch.no_grad():
        for layer in network.encoder[:6:2]:
            layer.bias.copy_(torch.linspace(-0.1, 0.1, len(layer.bias)))
    return network


def flickering(rng, shape, specks):
    """Each observation is the one before it, with so many bytes changed."""
    stacks = np.repeat(rng.integers(256, size=(1, *shape), dtype=np.uint8), 17, axis=0)
    for row in range(1, len(stacks)):
        flat = stacks.reshape(len(stacks), -1)
        flat[row:, rng.integers(flat.shape[1], size=specks)] ^= 128
    return stacks


def layers_skipping(network, stacks):
    found = convolve_changes(list(network.encoder), torch.from_numpy(stacks))
    return found[1] // 2 if found else 0


def assert_plain(network, stacks):
    """Both sides are float64, so one window that is wrongly skipped shows."""
    parameters = list(network.double().parameters())
    weights = torch.linspace(-1, 2, len(stacks))
    ours, plain = network(torch.from_numpy(stacks)), plain_forward("nature", parameters, stacks)
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-10)
    gradients = (
        torch.autograd.grad((weights * (logits.sum(1) + values)).sum(), parameters)
        for logits, values in (ours, plain)
    )
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_gives_the_plain_output_and_gradient(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 5), *4 * rng.integers(10, 18, size=2), rng.integers(1, 5))
    stacks = flickering(rng, shape, specks=rng.integers(3))
    network = nature(stacks)
    assert layers_skipping(network, stacks)
    assert_plain(network, stacks)


@pytest.mark.parametrize(("specks", "layers"), [(0, 3), (1, 3), (4, 2), (20, 1), (300, 0)])
def test_layers_in_which_much_changes_are_computed_whole(specks, layers):
    stacks = flickering(np.random.default_rng(0), (1, 64, 64, 3), specks)
    network = nature(stacks)
    assert layers_skipping(network, stacks) == layers
    assert_plain(network, stacks)


@pytest.mark.parametrize("env", ["atari/pong", {"id": "procgen/heist", "levels": [1]}], ids=str)
def test_real_frames_are_skipped(env):
    batch = Batch(roll_out(make_task(env, rollout=32)))
    stacks = batch.stacks_of(batch.observations[0])
    network = nature(stacks)
    assert layers_skipping(network, stacks) >= 2
    assert_plain(network, stacks)


def test_bfloat16_stays_near_float32():
    stacks = flickering(np.random.default_rng(0), (1, 64, 64, 3), 1)
    policy = make_task("procgen/maze", network="nature").new_policy()
    with torch.inference_mode():
        exact = policy.encode(torch.from_numpy(stacks))
        policy.use_bfloat16()
        rough = policy.encode(torch.from_numpy(stacks))
    assert 0 < relative_error(rough, exact) < 0.03


@pytest.mark.filterwarnings("ignore")
def test_a_trace_does_not_keep_the_pixels_that_it_was_made_with():
    first, second = (flickering(np.random.default_rng(seed), (1, 64, 64, 3), 1) for seed in (0, 1))
    traced = torch.jit.trace(network := nature(first), torch.from_numpy(first))
    torch.testing.assert_close(traced(torch.from_numpy(second)), network(torch.from_numpy(second)))


def test_torch_func_gives_the_same_gradient():
    stacks = flickering(np.random.default_rng(0), (1, 64, 64, 3), 1)
    network, inputs = nature(stacks), torch.from_numpy(stacks)
    gradients = torch.func.grad(
        lambda weights: torch.func.functional_call(network, weights, inputs)[1].sum()
    )(dict(network.named_parameters()))
    network(inputs)[1].sum().backward()
    assert relative_error(gradients["encoder.0.weight"], network.encoder[0].weight.grad) < 1e-4
