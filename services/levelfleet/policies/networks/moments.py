"""A running mean and variance."""

from typing import Any

import torch
from torch import Tensor, nn


def pooled(old: Any, count: Any, mean: Any, variance: Any) -> tuple[Any, Any, Any]:
    """The `old` count, mean and variance with those of new samples, as tensors or as arrays."""
    old_count, old_mean, old_variance = old
    share, shift = count / (total := old_count + count), mean - old_mean
    earlier = (1 - share) * (old_variance + share * shift**2)
    return total, old_mean + share * shift, earlier + share * variance


class Moments(nn.Module):
    """They are saved with the module that holds them."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @torch.no_grad()
    def observe(self, samples: Tensor) -> None:
        ours, theirs = list(self.buffers()), (samples.mean(dim=0), samples.var(dim=0, correction=0))
        torch._foreach_copy_(ours, pooled(ours, len(samples), *theirs))

    @property
    def deviation(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def forward(self, values: Tensor, limit: float) -> Tensor:
        return ((values - self.mean) / self.deviation).clamp(-limit, limit)
