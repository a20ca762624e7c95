"""Macro-actions: outputs beyond the env's own actions, each of which plays a run of those."""

from collections import deque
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

    def play(self, choice: int, pending: deque[int]) -> int:
        """A slot's next action. While it has some `pending`, the choice is not heeded."""
        if not pending:
            pending += [choice] if choice < self._actions else self.runs()[choice - self._actions]
        return pending.popleft()
