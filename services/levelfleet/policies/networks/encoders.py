"""Networks from scaled pixels (or vectors) to one feature vector per observation."""

import math

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from levelfleet.core.spaces import Spaces
from levelfleet.spec import registry
from levelfleet.spec.networks import (
    EgocentricSpec,
    GridSpec,
    ImpalaNetworkSpec,
    LayeredSpec,
    MLPSpec,
    NetworkSpec,
)


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def glorot(layers: nn.Sequential) -> nn.Sequential:
    """As TensorFlow starts them. With torch's default, features have a tenth of the spread."""
    for layer in layers.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)
    return layers


class GlobalAverage(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=(2, 3))


class Centred(nn.Module):
    """From pixels between 0 and 1 to about unit size around 0."""

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - 0.5).mul_(4)


class MiddleAndWhole(nn.Module):
    """The middle of a map, two places a side, with each channel's maximum and mean."""

    def forward(self, maps: Tensor) -> Tensor:
        top, left = (side // 2 - 1 for side in maps.shape[2:])
        middle = maps[:, :, top : top + 2, left : left + 2].flatten(1)
        return torch.cat([middle, maps.amax(dim=(2, 3)), maps.mean(dim=(2, 3))], dim=1)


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


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels at each position of a map."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Hadamard(nn.Module):
    """The product of two convolutions that keep the map's size."""

    def __init__(self, inputs: int, channels: int, kernel: int) -> None:
        super().__init__()
        self.pad = nn.ZeroPad2d(((kernel - 1) // 2, kernel // 2) * 2)
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(inputs, channels, kernel), ChannelNorm(channels), nn.GELU())
            for _ in range(2)
        )

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.pad(maps)
        return self.first(maps) * self.second(maps)


class FieldEncoder(nn.Module):
    """For structured observations. Each image has an encoder, and the rest a dense layer."""

    def __init__(self, spec: NetworkSpec, spaces: Spaces, frame_stack: int) -> None:
        super().__init__()
        self._sizes = [field.size for field in spaces.fields]
        self._pictures = spaces.grids if spec.takes_grids else spaces.pictures
        self.branches = nn.ModuleList()
        for size, picture in zip(self._sizes, self._pictures, strict=True):
            if picture:
                depth, height, width, channels = picture
                shape = frame_stack * depth * channels, height, width
                self.branches.append(make_encoder(spec, shape))
            else:
                dense = orthogonal(nn.Linear(frame_stack * size, spec.hidden))
                self.branches.append(nn.Sequential(nn.Flatten(), dense))
        self.joint = nn.Sequential(orthogonal(nn.Linear(spec.hidden, spec.hidden)), nn.ReLU())

    def forward(self, stacks: Tensor) -> Tensor:
        columns, outputs = stacks.split(self._sizes, dim=2), []
        for picture, branch, values in zip(self._pictures, self.branches, columns, strict=True):
            inputs = planes(values.unflatten(2, picture).flatten(1, 2)) if picture else values
            outputs.append(branch(inputs))
        return self.joint(sum(outputs))


def planes(stacks: Tensor) -> Tensor:
    """[n, depth, height, width, channels] to what a convolution takes, channels last in memory."""
    return stacks.permute(0, 2, 3, 1, 4).flatten(3).contiguous().permute(0, 3, 1, 2)


def make_encoder(
    spec: NetworkSpec, shape: tuple[int, ...], spaces: Spaces | None = None
) -> nn.Sequential:
    """`shape` is (channels, height, width) for images, and else begins with the stack's depth."""
    if spaces and spaces.fields and (spec.needs_images or spec.takes_grids):
        return nn.Sequential(FieldEncoder(spec, spaces, shape[0]))
    encoder = registry.implementation(spec.implementation)(spec, shape)
    if any(map(is_lazy, (*encoder.parameters(), *encoder.buffers()))):
        materialise(encoder, shape)
    layers = encoder if isinstance(encoder, nn.Sequential) else nn.Sequential(encoder)
    return _with_norms(layers) if isinstance(spec, LayeredSpec) and spec.layer_norm else layers


def _with_norms(layers: nn.Sequential) -> nn.Sequential:
    normed = nn.Sequential()
    for layer in layers:
        normed.append(layer)
        if isinstance(layer, nn.Conv2d):
            normed.append(ChannelNorm(layer.out_channels))
        elif isinstance(layer, nn.Linear):
            normed.append(nn.LayerNorm(layer.out_features))
    return normed


@torch.no_grad()
def materialise(encoder: nn.Module, shape: tuple[int, ...]) -> None:
    """Lazy layers make their weights in a first pass. In eval mode, it moves no statistics."""
    encoder.eval()(torch.zeros(2, *shape))


def nature(spec: NetworkSpec, shape: tuple[int, ...]) -> nn.Sequential:
    """Mnih et al., 2015."""
    layers = nn.Sequential()
    for inputs, outputs, kernel, stride in ((shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers.append(orthogonal(nn.Conv2d(inputs, outputs, kernel, stride)))
        layers.append(nn.ReLU(inplace=True))
    layers.append(FlattenChannelsLast())
    layers.append(orthogonal(nn.Linear(_width(layers, shape), spec.hidden)))
    return layers.append(nn.ReLU(inplace=True))


def impala(spec: ImpalaNetworkSpec, shape: tuple[int, ...]) -> nn.Sequential:
    """Espeholt et al., 2018."""
    layers = _residual_blocks(shape[0], spec.width).append(FlattenChannelsLast()).append(nn.ReLU())
    layers.append(nn.Linear(_width(layers, shape), spec.hidden))
    return glorot(layers.append(nn.ReLU(inplace=True)))


def impoola(spec: ImpalaNetworkSpec, shape: tuple[int, ...]) -> nn.Sequential:
    """Trumpp et al., 2025."""
    layers = _residual_blocks(shape[0], spec.width).append(nn.ReLU()).append(GlobalAverage())
    layers.append(nn.Linear(_width(layers, shape), spec.hidden))
    return glorot(layers.append(nn.ReLU(inplace=True)))


def _residual_blocks(inputs: int, width: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (16 * width, 32 * width, 32 * width):
        layers.append(nn.Conv2d(inputs, channels, 3, padding=1))
        layers.append(nn.MaxPool2d(3, stride=2, padding=1))
        layers.append(Residual(channels)).append(Residual(channels))
        inputs = channels
    return layers


def hadamax(spec: NetworkSpec, shape: tuple[int, ...]) -> nn.Sequential:
    """Kooi et al., 2025."""
    layers = nn.Sequential(
        *(Hadamard(shape[0], 32, 8), nn.MaxPool2d(4, ceil_mode=True)),
        *(Hadamard(32, 64, 4), nn.MaxPool2d(2, ceil_mode=True)),
        *(Hadamard(64, 64, 3), nn.MaxPool2d(3, stride=1, padding=1)),
        FlattenChannelsLast(),
    )
    layers.append(nn.Linear(_width(layers, shape), spec.hidden))
    return glorot(layers.append(nn.LayerNorm(spec.hidden)).append(nn.GELU()))


def egocentric(spec: EgocentricSpec, shape: tuple[int, ...]) -> nn.Sequential:
    layers = nn.Sequential(
        *(Centred(), nn.Conv2d(shape[0], spec.channels // 2, 4, 4), nn.ReLU(inplace=True)),
        nn.Conv2d(spec.channels // 2, spec.channels, 4, 2, 1),
        *(Residual(spec.channels) for _ in range(spec.blocks)),
        *(nn.ReLU(), MiddleAndWhole()),
    )
    layers.append(nn.Linear(_width(layers, shape), spec.hidden))
    return glorot(layers.append(nn.ReLU(inplace=True)))


def grid(spec: GridSpec, shape: tuple[int, ...]) -> nn.Sequential:
    """Nothing is pooled, as each cell counts."""
    layers, inputs = nn.Sequential(), shape[0]
    for channels in (spec.channels, 2 * spec.channels):
        layers.append(orthogonal(nn.Conv2d(inputs, channels, 3, padding=0)))
        layers.append(nn.ReLU(inplace=True))
        inputs = channels
    layers.append(FlattenChannelsLast())
    layers.append(orthogonal(nn.Linear(_width(layers, shape), spec.hidden)))
    return layers.append(nn.ReLU(inplace=True))


def mlp(spec: MLPSpec, shape: tuple[int, ...]) -> nn.Sequential:
    layers = nn.Sequential(FlattenChannelsLast() if len(shape) == 3 else nn.Flatten())
    inputs, activation = math.prod(shape), nn.ReLU if spec.activation == "relu" else nn.Tanh
    for _ in range(spec.layers):
        layers.append(orthogonal(nn.Linear(inputs, spec.hidden))).append(activation())
        inputs = spec.hidden
    return layers


@torch.no_grad()
def _width(layers: nn.Module, shape: tuple[int, ...]) -> int:
    return layers(torch.zeros(1, *shape)).shape[1]
