"""Loss terms, one value per sample, so that any split of a minibatch sums to the same total."""

import torch
from torch import Tensor

Scalar = float | Tensor
"""A tensor within a graph, where a number would be frozen."""


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: Scalar, high: Scalar) -> Tensor:
    """PPO's policy loss (Schulman et al., 2017)."""
    return -torch.minimum(ratios * advantages, _clamp(ratios, low, high) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: Scalar) -> Tensor:
    clipped = old_values + _clamp(values - old_values, -clip, clip)
    return 0.5 * torch.maximum((values - targets).square(), (clipped - targets).square())


def standardise(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-8)


def explained_variance(values: Tensor, targets: Tensor) -> Tensor:
    return 1 - (targets - values).var(correction=0) / targets.var(correction=0).clamp(min=1e-8)


def _clamp(values: Tensor, low: Scalar, high: Scalar) -> Tensor:
    return values.clamp(low, high)  # type: ignore[arg-type]
