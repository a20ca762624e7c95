"""Networks from scaled pixels (or vectors) to one feature vector per observation."""

import math

import torch
from torch import Tensor, nn

from levelfleet.errors import TaskError
from levelfleet.spec.networks import ImpalaNetworkSpec, MLPSpec, NetworkSpec


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class FlattenChannelsLast(nn.Module):
    """Flattens in the order that the data already has in memory, so it copies nothing."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.second(self.first(maps.relu()).relu_())


def make_encoder(spec: NetworkSpec, input_shape: tuple[int, ...]) -> nn.Sequential:
    """`input_shape` is (channels, height, width) for images."""
    if isinstance(spec, MLPSpec):
        return _mlp(spec, input_shape)
    if len(input_shape) != 3 or min(input_shape[1:]) < 36:
        raise TaskError(f"the {spec.name} network needs images of 36x36 or more; use network: mlp")
    if isinstance(spec, ImpalaNetworkSpec):
        return _impala(spec, input_shape)
    return _nature(spec, input_shape)


def _nature(spec: NetworkSpec, shape: tuple[int, ...]) -> nn.Sequential:
    """Mnih et al., 2015."""
    layers = nn.Sequential()
    for inputs, outputs, kernel, stride in ((shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers.append(orthogonal(nn.Conv2d(inputs, outputs, kernel, stride)))
        layers.append(nn.ReLU(inplace=True))
    layers.append(FlattenChannelsLast())
    layers.append(orthogonal(nn.Linear(_width(layers, shape), spec.hidden)))
    return layers.append(nn.ReLU(inplace=True))


def _impala(spec: ImpalaNetworkSpec, shape: tuple[int, ...]) -> nn.Sequential:
    """Espeholt et al., 2018, with torch's default initialisation."""
    layers, inputs = nn.Sequential(), shape[0]
    for channels in (16 * spec.width, 32 * spec.width, 32 * spec.width):
        layers.append(nn.Conv2d(inputs, channels, 3, padding=1))
        layers.append(nn.MaxPool2d(3, stride=2, padding=1))
        layers.append(Residual(channels)).append(Residual(channels))
        inputs = channels
    layers.append(FlattenChannelsLast()).append(nn.ReLU())
    layers.append(nn.Linear(_width(layers, shape), spec.hidden))
    return layers.append(nn.ReLU(inplace=True))


def _mlp(spec: MLPSpec, shape: tuple[int, ...]) -> nn.Sequential:
    layers = nn.Sequential(FlattenChannelsLast() if len(shape) == 3 else nn.Flatten())
    inputs, activation = math.prod(shape), nn.ReLU if spec.activation == "relu" else nn.Tanh
    for _ in range(spec.layers):
        layers.append(orthogonal(nn.Linear(inputs, spec.hidden))).append(activation())
        inputs = spec.hidden
    return layers


@torch.no_grad()
def _width(layers: nn.Module, shape: tuple[int, ...]) -> int:
    return layers(torch.zeros(1, *shape)).shape[1]
