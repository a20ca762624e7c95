"""Macro-actions: outputs beyond the env's own actions, each of which plays a run of those."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Macros(nn.Module):
    """The table is among the weights, so a policy and its macros always travel together."""

    table: Tensor

    def __init__(self, actions: int, count: int, longest: int) -> None:
        super().__init__()
        self._actions = actions
        self.register_buffer("table", torch.full((count, longest), -1.0))

    def runs(self) -> list[list[int]]:
        """A macro that has not been mined yet is empty."""
        return [[int(action) for action in row if action >= 0] for row in self.table.tolist()]

    def define(self, number: int, run: Sequence[int]) -> None:
        self.table[number] = -1
        self.table[number, : len(run)] = torch.tensor(run, dtype=torch.float32)

    def forward(self, outputs: Tensor) -> Tensor:
        """Puts empty macros out of any argmax's reach."""
        return outputs + nn.functional.pad(self.table[:, 0].clamp(max=0), (self._actions, 0)) * 1e9

    def expand(self, choices: Tensor) -> Tensor:
        """The run of actions that each choice stands for, padded with -1."""
        runs = self.table[(choices - self._actions).clamp(min=0)]
        alone = nn.functional.pad(choices[:, None].float(), (0, runs.shape[1] - 1), value=-1)
        return torch.where(choices[:, None] < self._actions, alone, runs)
