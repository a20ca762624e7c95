"""The loss of each stage, for a minibatch of steps with one goal each."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from levelfleet.algorithms.leap.networks import VAE, Distances

Steps = Mapping[str, Tensor]


class Losses(NamedTuple):
    """Each tensor has an entry for each step."""

    total: Tensor
    errors: Tensor
    """The next priorities."""
    metrics: dict[str, Tensor]


def vae_losses(vae: VAE, steps: Steps, kl_coef: float) -> Losses:
    """On the goals, as those are states from anywhere in an episode, its ending included."""
    logits, kl = (each[:, 0] for each in vae(steps["layouts"], steps["goals"]))
    loss = cross_entropy(logits, steps["goals"][:, 0], reduction="none")
    return Losses(loss + kl_coef * kl, loss, {"reconstruction_loss": loss, "code_kl": kl})


def distance_targets(onward: Tensor, is_reached: Tensor, is_ended: Tensor, bins: Tensor) -> Tensor:
    """Histograms, with each target spread over the two bins beside it. The goal is terminal too."""
    far = len(bins)
    targets = (1 + onward).clamp(max=far).masked_fill(is_ended, far).masked_fill(is_reached, 1)
    return (1 - (targets[..., None] - bins).abs()).clamp(min=0)


def distance_losses(
    network: Distances, target: Distances, steps: Steps, delusions: Tensor, delusion_coef: float
) -> Losses:
    """`delusions` are further goals, [steps, 0 or 1], which no episode need have reached."""
    goals = torch.cat([steps["goals"], delusions], dim=1)
    cells = torch.cat([steps["cells"], steps["next_cells"], goals], dim=1)
    directions = torch.cat([steps["directions"], steps["next_directions"], 0 * goals], dim=1)
    found = network.encoder(steps["layouts"], cells, directions)
    with torch.no_grad():
        best = network(found[:, 1:2], found[:, 2:]).argmin(dim=2, keepdim=True)
        judged = target.encoder(steps["layouts"], cells[:, 1:], directions[:, 1:])
        onward = target(judged[:, :1], judged[:, 1:]).gather(2, best)[..., 0]
        is_reached = steps["next_cells"] == goals
        targets = distance_targets(onward, is_reached, steps["ended"] > 0, network.bins)
    taken = steps["actions"][..., None, None].expand(-1, goals.shape[1], 1, len(network.bins))
    log_chances = (
        network.logits(found[:, :1], found[:, 2:]).gather(2, taken)[:, :, 0].log_softmax(2)
    )
    losses = -(targets * log_chances).sum(dim=2)
    errors = ((targets - log_chances.exp()) @ network.bins)[:, 0].abs()
    terminal = binary_cross_entropy_with_logits(
        network.terminal(found[:, 1]), steps["ended"].float(), reduction="none"
    )[:, 0]
    distance, delusion = losses[:, 0], losses[:, 1:].sum(dim=1)
    metrics = {"distance_loss": distance, "delusion_loss": delusion, "terminal_loss": terminal}
    total = distance + delusion_coef * delusion + terminal
    kl = (distance + targets[:, 0].xlogy(targets[:, 0]).sum(dim=1)).clamp(min=0)
    return Losses(total, kl, metrics | {"distance_error": errors})
