"""Loss terms, one value per sample, so that any split of a minibatch sums to the same total."""

import torch
from torch import Tensor


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's policy loss (Schulman et al., 2017)."""
    return -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - targets).square(), (clipped - targets).square())


def standardise(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-8)


def explained_variance(values: Tensor, targets: Tensor) -> Tensor:
    return 1 - (targets - values).var(correction=0) / targets.var(correction=0).clamp(min=1e-8)
