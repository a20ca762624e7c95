"""A running mean and variance that are saved with the module that holds them."""

import torch
from torch import Tensor, nn


class Moments(nn.Module):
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
        self.count += len(samples)
        share, shift = len(samples) / self.count, samples.mean(dim=0) - self.mean
        earlier = (1 - share) * (self.variance + share * shift**2)
        self.variance.copy_(earlier + share * samples.var(dim=0, correction=0))
        self.mean += share * shift

    @property
    def deviation(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def forward(self, values: Tensor, limit: float) -> Tensor:
        return ((values - self.mean) / self.deviation).clamp(-limit, limit)
