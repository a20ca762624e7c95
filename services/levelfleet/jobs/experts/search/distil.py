"""Teaches a network to play a route: every action must lead the others by a clear margin."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from levelfleet.core.stacking import push
from levelfleet.envs.procgen.simulator import Simulator
from levelfleet.policies.networks.actor_critic import ActorCritic

_WANTED_MARGIN = 1.0
_MINIBATCH = 128
_CLONING_STEPS = 80
_SHARPENING_STEPS = 60
# As shares of the inputs' mean square. The smaller, the finer the differences that it can use.
_RIDGES = (1e-2, 1e-4, 1e-6)


def observations_along(simulator: Simulator, actions: bytes, depth: int) -> np.ndarray:
    """The stack of frames on which each action is played."""
    simulator.restore(simulator.initial_state)
    stack = np.zeros((1, depth, *simulator.frame.shape), np.uint8)
    stacks = np.empty((len(actions), *stack.shape[1:]), np.uint8)
    for step, action in enumerate(actions):
        stacks[step] = stack = push(stack, simulator.frame[None], np.zeros(1, bool))
        simulator.step(action)
    return stacks


def distil(
    network: ActorCritic,
    stacks: np.ndarray,
    actions: bytes,
    rng: np.random.Generator,
    check_stop: Callable[[], None] = lambda: None,
) -> None:
    """Trains on the network's device. It can fail only where equal inputs ask for two actions."""
    device = next(network.parameters()).device
    parts = torch.from_numpy(stacks).split(_MINIBATCH)
    frames = torch.cat([network.shrink(part.to(device)) for part in parts])
    targets = torch.tensor(list(actions), device=device)
    if network.spec.center:  # the first stacks are partly blank, and would set the scale
        network.center_on(
            frames[min(network.frame_stack, len(frames)) - 1 :: len(frames) // 512 + 1]
        )
    for parameter in network.value.parameters():  # random values would wreck RL's first steps
        nn.init.zeros_(parameter)
    _clone(network, frames, targets, rng, check_stop)

    dense = next(i for i, layer in enumerate(network.encoder) if isinstance(layer, nn.Linear))
    with torch.no_grad():
        features = torch.cat(
            [network.encoder[:dense](network.prepare(part)) for part in frames.split(_MINIBATCH)]
        )
    above = nn.Sequential(*list(network.encoder)[dense + 1 :], network.policy)
    _sharpen(network.encoder[dense], above, features, targets, check_stop)


def _clone(
    network: ActorCritic,
    frames: Tensor,
    targets: Tensor,
    rng: np.random.Generator,
    check_stop: Callable[[], None],
) -> None:
    """Plain behaviour cloning, which gets most steps right."""
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for _ in range(_CLONING_STEPS):
        check_stop()
        rows = torch.from_numpy(rng.permutation(len(frames))[:_MINIBATCH]).to(frames.device)
        logits = network(frames[rows])[0]
        if _is_clear(logits, targets[rows]):
            return
        optimizer.zero_grad()
        cross_entropy(logits, targets[rows]).backward()
        optimizer.step()


def _sharpen(
    layer: nn.Module,
    above: nn.Module,
    features: Tensor,
    targets: Tensor,
    check_stop: Callable[[], None],
) -> None:
    """Tells apart steps whose frames differ by a few pixels, which gradient descent does slowly.

    It descends on the change wanted in the dense layer's output at each step, and turns that into
    the smallest change of weights by ridge regression. That amounts to whitening the inputs.
    """
    assert isinstance(layer, nn.Linear)
    gram = None
    for ridge in _RIDGES:
        with torch.no_grad():
            outputs = layer(features)
            if _is_clear(above(outputs.clone()), targets):
                return
        if gram is None:
            gram = features.double() @ features.double().T
        damping = ridge * gram.diagonal().mean().clamp(min=1) * torch.eye(len(gram)).to(gram)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram + damping))
        reach = (gram @ inverse).float()
        wanted = torch.zeros_like(outputs, requires_grad=True)
        groups = [
            {"params": [wanted], "lr": 0.03 * outputs.std().item()},
            {"params": above.parameters(), "lr": 1e-3},
        ]
        optimizer = torch.optim.Adam(groups, fused=True)
        for _ in range(_SHARPENING_STEPS):
            check_stop()
            logits = above(outputs + reach @ wanted)
            shortfall = (2 * _WANTED_MARGIN - _margins(logits, targets)).relu()
            if shortfall.max() < _WANTED_MARGIN / 2:
                break
            optimizer.zero_grad()
            shortfall.square().sum().backward()
            optimizer.step()
        with torch.no_grad():
            layer.weight += ((inverse @ wanted.double()).T @ features.double()).float()


def _is_clear(logits: Tensor, targets: Tensor) -> bool:
    return bool(_margins(logits, targets).min() >= _WANTED_MARGIN)


def _margins(logits: Tensor, targets: Tensor) -> Tensor:
    rivals = logits.scatter(1, targets[:, None], -torch.inf)
    return logits.gather(1, targets[:, None])[:, 0] - rivals.amax(dim=1)
