"""Cuts a minibatch into micro-batches. The cuts depend on the data alone, never on the machine."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.probing import bytes_kept
from levelfleet.spec.networks import OwnNetworkSpec

Numbers = Any
"""An array of integers. Within a captured step it is a tensor, whose values nothing may read."""

_SMALLEST_WORTH_HALVING = 32
_LIGHT_BYTES, _MOST_PASSES = 32_768, 8


class MicroBatch(NamedTuple):
    indices: Numbers
    """Which samples, or which trajectories, of the minibatch it holds."""
    observations: Numbers

    @classmethod
    def whole(cls, observations: Numbers) -> "MicroBatch":
        if isinstance(observations, Tensor):
            return cls(torch.arange(len(observations), device=observations.device), observations)
        return cls(np.arange(len(observations)), observations)

    def split(self, count: int) -> list["MicroBatch"]:
        """Up to `count` even parts, by position alone."""
        size = len(self.indices)
        count = min(count, size)
        edges = pairwise(size * number // count for number in range(count + 1))
        return [MicroBatch(self.indices[a:b], self.observations[a:b]) for a, b in edges]

    def cut(self, count: int) -> list["MicroBatch"]:
        """Up to `count` even parts. Equal samples stay together, and trajectories stay whole."""
        if count == 1:
            return [self]
        if self.observations.ndim > 1:
            return self.split(count)
        order = np.argsort(self.observations, kind="stable")
        starts = np.flatnonzero(np.diff(self.observations[order], prepend=-1))
        size = math.ceil(len(starts) / count)
        parts = np.split(order, starts[size::size])
        return [MicroBatch(self.indices[part], self.observations[part]) for part in parts]

    def cut_to(self, size: int) -> list["MicroBatch"]:
        """Parts of about `size` distinct observations. Pairs keep two threads equally busy."""
        distinct = len(np.unique(self.observations))
        count = math.ceil(distinct / size)
        if distinct >= _SMALLEST_WORTH_HALVING:
            count += count % 2
        return self.cut(count)


def passes_per_micro_batch(network: ActorCritic) -> int:
    """Of the encoder. Several where it keeps little for its gradient, to spread the loss's cost."""
    if any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
        return 1
    if isinstance(network.spec, OwnNetworkSpec):
        each = network.spec.findings.sample_bytes
    else:
        spaces = network.spaces
        stack = np.zeros((1, network.frame_stack, *spaces.packed_shape), spaces.frame_dtype)
        each = bytes_kept(lambda count: network.encode(torch.from_numpy(stack.repeat(count, 0))))
    return min(max(_LIGHT_BYTES // each, 1), _MOST_PASSES)
