"""What the policy's network sees: the frame, moved so that the agent is at its centre.

A place is a pixel's row and column, and a move is the difference of two. A symmetry is a number
from 0 to 7, whose bits say to mirror left and right, to mirror up and down, and to swap the axes.
"""

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.core.spaces import Spaces
from levelfleet.envs.procgen.games import SPACES
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.encoders import Centred, glorot

SIDE = SPACES.frame_shape[0]
VIEW_SPACES = Spaces((SIDE, SIDE, 4), "uint8", SPACES.actions)
"""Three colours, and a mark on what has wrapped around from the frame's other side."""
SYMMETRIES, MIRRORS = 8, 2
_PATCH, _CHANNELS = 4, 24
_MOVE_UNIT = 8.0


def _turned(grid: np.ndarray, symmetry: int) -> np.ndarray:
    grid = grid[:, ::-1] if symmetry & 1 else grid
    grid = grid[::-1] if symmetry & 2 else grid
    return grid.swapaxes(0, 1) if symmetry & 4 else grid


def _tables() -> tuple[np.ndarray, np.ndarray]:
    pad = np.array([[2, 5, 8], [1, 4, 7], [0, 3, 6]])  # as it lies on the screen
    down_and_right = pad[2, 1], pad[1, 2]
    sources = np.tile(np.arange(SPACES.actions), (SYMMETRIES, 1))
    turns = np.empty((SYMMETRIES, 2, 2), np.float32)
    for symmetry in range(SYMMETRIES):
        sources[symmetry, pad] = turned = _turned(pad, symmetry)
        turns[symmetry] = [np.argwhere(turned == action)[0] - 1 for action in down_and_right]
    return sources, turns


ACTION_SOURCES, TURNS = _tables()
"""By symmetry: the real action that each stands for in a view, and a matrix that turns a move."""


class Viewer(nn.Module):
    offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        grid = np.indices((SIDE, SIDE), np.int32).transpose(1, 2, 0) - SIDE // 2
        offsets = np.array([_turned(grid, each).reshape(-1, 2).T for each in range(SYMMETRIES)])
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, frames: Tensor, places: Tensor, symmetries: Tensor) -> Tensor:
        """From bytes of [n, side, side, 3] to an encoder's input."""
        at = self.offsets.index_select(0, symmetries) + places.int()[..., None]
        is_outside = (at < 0) | (at >= SIDE)
        rows, columns = (at - SIDE * ((at >= SIDE).int() - (at < 0).int())).unbind(1)
        firsts = torch.ones_like(rows[:, :1]).cumsum(0, dtype=rows.dtype) - 1
        sources = ((firsts * SIDE + rows) * SIDE + columns).flatten()
        pixels = frames.flatten(0, 2).index_select(0, sources)
        marks = (is_outside[:, 0] ^ is_outside[:, 1]).reshape(-1, 1).to(pixels.dtype) * 255
        views = torch.cat([pixels, marks], dim=1).float() / 255
        return views.view(-1, *VIEW_SPACES.frame_shape).permute(0, 3, 1, 2)


def features_of(views: Tensor, network: ActorCritic) -> Tensor:
    pool = network.spec.pool
    return network.encoder(nn.functional.avg_pool2d(views, pool) if pool > 1 else views)


class Locator(nn.Sequential):
    """Finds the agent. From frames as an encoder takes them to a logit for each pixel."""

    def __init__(self) -> None:
        super().__init__(
            *(Centred(), nn.Conv2d(3, _CHANNELS, _PATCH, _PATCH), nn.ReLU(inplace=True)),
            *(nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(_CHANNELS, _PATCH**2, 1), nn.PixelShuffle(_PATCH), nn.Flatten()),
        )
        glorot(self).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class MoveHead(nn.Linear):
    """From a view's features to the move that each action would make."""

    def __init__(self, features: int) -> None:
        super().__init__(features, 2 * SPACES.actions)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return _MOVE_UNIT * super().forward(features).unflatten(1, (-1, 2))


def as_place(pixels: Tensor) -> Tensor:
    return torch.stack([pixels // SIDE, pixels % SIDE], dim=1)


def as_pixel(places: Tensor) -> Tensor:
    return places[..., 0] * SIDE + places[..., 1]
