"""A network that stands in for a GPU: it waits for a given time, and computes next to nothing."""

import time
from typing import ClassVar

import torch
from torch import Tensor, nn

from levelfleet.spec.networks import NetworkSpec

ENTRY_POINTS = f"[levelfleet.networks]\nwaiting = {__name__}:WaitingSpec\n"


class WaitingSpec(NetworkSpec):
    implementation: ClassVar[str] = f"{__name__}:Waiting"

    hidden: int = 8
    acting: float = 0.0
    """Seconds for a pass in eval mode, of any size."""
    learning: float = 0.0
    """Seconds for each sample of a pass that has a gradient."""


class Waiting(nn.Module):
    def __init__(self, spec: WaitingSpec, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._spec, self.layer = spec, nn.Linear(shape[0], spec.hidden)

    def forward(self, pixels: Tensor) -> Tensor:
        if not self.training:
            time.sleep(self._spec.acting)
        elif torch.is_grad_enabled():
            time.sleep(self._spec.learning * len(pixels))
        return self.layer(pixels[:, :, 0, 0])
