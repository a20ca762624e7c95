"""A plug-in network that costs next to nothing, so that all the other work shows."""

from typing import ClassVar

from torch import Tensor, nn

from levelfleet.spec.networks import NetworkSpec

ENTRY_POINTS = """
[levelfleet.networks]
thin = benchmarks.thin_network:ThinSpec
"""
STRIDE = 8


class ThinSpec(NetworkSpec):
    """A linear layer on every eighth pixel."""

    implementation: ClassVar = "benchmarks.thin_network:Thin"
    needs_images: ClassVar = True

    hidden: int = 32


class Thin(nn.Module):
    def __init__(self, spec: ThinSpec, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, height, width = shape
        self.linear = nn.Linear(channels * (height // STRIDE) * (width // STRIDE), spec.hidden)

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(images[:, :, ::STRIDE, ::STRIDE].flatten(1))
