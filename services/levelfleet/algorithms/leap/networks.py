"""The VAE and the distances. A state is a layout of classes, a cell of it, and a direction.

Layouts are [batch, cells]. Cells and directions are [batch, any], as states share their layout.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from levelfleet.algorithms.leap.spec import LEAPSpec

_BYTE_VALUES = 256
_EMBEDDING, _CHANNELS, _ATTENDED = 8, 32, 4


class DenseEncoder(nn.Module):
    def __init__(self, height: int, width: int, features: int) -> None:
        super().__init__()
        self.classes = nn.Embedding(_BYTE_VALUES, _EMBEDDING)
        self.layout = nn.Linear(height * width * _EMBEDDING, features)
        self.cells = nn.Embedding(height * width, features)
        self.directions = nn.Embedding(
            _BYTE_VALUES, features, _weight=torch.zeros(_BYTE_VALUES, features)
        )
        self.out = nn.Sequential(nn.ReLU(), nn.Linear(features, features), nn.ReLU())

    def forward(self, layouts: Tensor, cells: Tensor, directions: Tensor) -> Tensor:
        shared = self.layout(self.classes(layouts).flatten(1))
        return self.out(shared[:, None] + self.cells(cells) + self.directions(directions))


class AttentionEncoder(nn.Module):
    """Convolutions read the layout. The agent's cell then attends to the four that fit it best."""

    def __init__(self, height: int, width: int, features: int) -> None:
        super().__init__()
        self._shape = height, width, _EMBEDDING
        self.classes = nn.Embedding(_BYTE_VALUES, _EMBEDDING)
        self.convolutions = nn.Sequential(
            nn.Conv2d(_EMBEDDING, _CHANNELS, 3, padding=1), nn.ReLU(),
            nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1), nn.ReLU(),
        )  # fmt: skip
        self.positions = nn.Parameter(torch.randn(height * width, _CHANNELS // 2))
        size = _CHANNELS + _CHANNELS // 2
        self.directions = nn.Embedding(_BYTE_VALUES, size, _weight=torch.zeros(_BYTE_VALUES, size))
        self.query = nn.Linear(size, size)
        self.out = nn.Sequential(nn.Linear(2 * size, features), nn.ReLU())

    def forward(self, layouts: Tensor, cells: Tensor, directions: Tensor) -> Tensor:
        grids = self.classes(layouts).reshape(-1, *self._shape).permute(0, 3, 1, 2)
        maps = self.convolutions(grids).flatten(2).transpose(1, 2)
        maps = torch.cat([maps, self.positions.expand(maps.shape[0], -1, -1)], dim=2)
        own = maps.gather(1, cells[..., None].expand(-1, -1, maps.shape[2]))
        own = own + self.directions(directions)
        scores = self.query(own) @ maps.transpose(1, 2) / maps.shape[2] ** 0.5
        is_top = scores >= scores.topk(min(_ATTENDED, maps.shape[1])).values[..., -1:]
        attended = scores.masked_fill(~is_top, -torch.inf).softmax(dim=2) @ maps
        return self.out(torch.cat([own, attended], dim=2))


_ENCODERS = {"dense": DenseEncoder, "attention": AttentionEncoder}


class VAE(nn.Module):
    """A code says where the agent is. The layout comes from another frame of the episode."""

    is_frozen: Tensor
    codes: Tensor

    def __init__(self, spec: LEAPSpec, height: int, width: int) -> None:
        super().__init__()
        self.encoder = _ENCODERS[spec.encoder](height, width, spec.features)
        self.to_code = _dense(spec.features, spec, spec.layers, spec.bits)
        self.classes = nn.Embedding(_BYTE_VALUES, _EMBEDDING)
        self.from_layout = nn.Linear(height * width * _EMBEDDING, spec.hidden, bias=False)
        self.from_code = nn.Linear(spec.bits, spec.hidden)
        self.to_cell = _dense(spec.hidden, spec, spec.layers - 1, height * width)
        self.register_buffer("is_frozen", torch.zeros(1))
        codes = torch.arange(2**spec.bits)[:, None] // 2 ** torch.arange(spec.bits) % 2
        self.register_buffer("codes", codes.float(), persistent=False)

    def forward(self, layouts: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Logits over the cells, and the KL of each code's distribution from uniform."""
        logits = self.encode(layouts, cells)
        chances = logits.sigmoid()
        codes = (logits > 0).float() + (chances - chances.detach())
        entropy = nn.functional.softplus(logits) - chances * logits
        return self.decode(layouts, codes), (math.log(2) - entropy).sum(dim=-1)

    def encode(self, layouts: Tensor, cells: Tensor) -> Tensor:
        """Each bit's logit. Unscaled, they saturate, and cells that share a code never part."""
        logits = self.to_code(self.encoder(layouts, cells, torch.zeros_like(cells)))
        return nn.functional.normalize(logits, dim=-1) * logits.shape[-1] ** 0.5

    def decode(self, layouts: Tensor, codes: Tensor) -> Tensor:
        context = self.from_layout(self.classes(layouts).flatten(1))[:, None]
        return self.to_cell((self.from_code(2 * codes - 1) + context).relu())


class Distances(nn.Module):
    """For each action, a histogram of the steps to a goal; and whether a state is terminal."""

    bins: Tensor

    def __init__(self, spec: LEAPSpec, height: int, width: int, actions: int) -> None:
        super().__init__()
        self.encoder = _ENCODERS[spec.encoder](height, width, spec.features)
        self.head = _dense(3 * spec.features, spec, spec.layers, actions * spec.max_distance)
        self.terminal = _dense(spec.features, spec, spec.layers, 1)
        self.register_buffer("bins", torch.arange(1.0, spec.max_distance + 1), persistent=False)

    def logits(self, states: Tensor, goals: Tensor) -> Tensor:
        """[..., actions, bins], from the encoder's features."""
        states, goals = torch.broadcast_tensors(states, goals)
        # Without their difference, it takes long to learn when the two are the same.
        pairs = torch.cat([states, goals, (states - goals).abs()], dim=-1)
        return self.head(pairs).unflatten(-1, (-1, self.bins.shape[0]))

    def forward(self, states: Tensor, goals: Tensor) -> Tensor:
        """The histograms' means."""
        return self.logits(states, goals).softmax(dim=-1) @ self.bins


def _dense(inputs: int, spec: LEAPSpec, layers: int, outputs: int) -> nn.Module:
    sizes = [inputs, *[spec.hidden] * layers]
    hidden = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs))
