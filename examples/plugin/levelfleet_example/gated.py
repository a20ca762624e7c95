import math

from torch import nn

from levelfleet_example.options import GatedSpec


def gated(spec: GatedSpec, shape: tuple[int, ...]) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 2 * spec.hidden), nn.GLU())
