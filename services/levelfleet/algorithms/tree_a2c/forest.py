"""A sum of regression trees, held and evaluated as arrays."""

import torch
from torch import Tensor, nn

from levelfleet.core.formats.tensors import Arrays

_TREES_AT_ONCE = 2048


class Forest(nn.Module):
    """Each tree is complete, and node i has the children 2i + 1 and 2i + 2.

    An input goes right where `inputs[feature] > threshold`. The arrays have a row for each tree.
    """

    features: Tensor
    thresholds: Tensor
    leaves: Tensor

    def __init__(self, depth: int, outputs: int) -> None:
        super().__init__()
        self.depth = depth
        self.register_buffer("features", torch.zeros(0, 2**depth - 1, dtype=torch.int64))
        self.register_buffer("thresholds", torch.zeros(0, 2**depth - 1))
        self.register_buffer("leaves", torch.zeros(0, 2**depth, outputs))

    @property
    def size(self) -> int:
        return self.leaves.shape[0]

    def forward(self, inputs: Tensor) -> Tensor:
        """From [n, inputs] to [n, outputs]."""
        total = inputs.new_zeros(inputs.shape[0], self.leaves.shape[2])
        for start in range(0, self.size, _TREES_AT_ONCE):
            total = total + self._sum(inputs, slice(start, start + _TREES_AT_ONCE))
        return total

    def _sum(self, inputs: Tensor, trees: slice) -> Tensor:
        features, thresholds = self.features[trees], self.thresholds[trees]
        rows, (count, splits) = inputs.shape[0], features.shape
        # As [trees, n], each tree's row of an array is one `gather` away.
        nodes, columns = features.new_zeros(count, rows), inputs.T
        for _ in range(self.depth):
            goes_right = columns.gather(0, features.gather(1, nodes)) > thresholds.gather(1, nodes)
            nodes = 2 * nodes + 1 + goes_right
        leaves = self.leaves[trees]
        reached = (nodes - splits)[..., None].expand(-1, -1, leaves.shape[2])
        return leaves.gather(1, reached).sum(dim=0)

    def extend(self, arrays: Arrays) -> None:
        """Adds trees of the same depth."""
        added = {name: torch.tensor(arrays[name]) for name in self._buffers}
        if len({len(each) for each in added.values()}) > 1:
            raise ValueError("a forest's arrays differ in length")
        for name, rows in added.items():
            setattr(self, name, torch.cat([held := getattr(self, name), rows.to(held)]))

    def clear(self) -> None:
        for name in self._buffers:
            setattr(self, name, getattr(self, name)[:0])
