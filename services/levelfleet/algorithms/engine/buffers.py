"""Keeps the buffers of several learners equal, by moving each as they did on average."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_PREFIX = "buffer/"


class BufferMoves:
    """Those that a network makes from now on."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._before = {name: each.detach().clone() for name, each in network.named_buffers()}

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """So that a pass which is tried again counts once."""
        try:
            yield
        except torch.OutOfMemoryError:
            self.take_back(0)
            raise

    @torch.no_grad()
    def take_back(self, share: float) -> dict[str, Tensor]:
        """Undoes them, and gives this share of each, for `move_buffers`."""
        moves = {}
        for name, before in self._before.items():
            now = self._network.get_buffer(name)
            move = (now.double() - before.double()).where(now != before, 0)  # some are infinite
            moves[_PREFIX + name] = (share * move).float()
            now.copy_(before)
        return moves


@torch.no_grad()
def move_buffers(network: nn.Module, sums: dict[str, Tensor]) -> dict[str, Tensor]:
    """It returns the sums that are no moves."""
    for name, move in sums.items():
        if name.startswith(_PREFIX):
            buffer = network.get_buffer(name.removeprefix(_PREFIX))
            moved = buffer.double() + move
            buffer.copy_(moved if buffer.is_floating_point() else moved.round())
    return {name: each for name, each in sums.items() if not name.startswith(_PREFIX)}
