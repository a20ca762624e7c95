"""Lessons as one optimiser step sees them: turned, recoloured, and on the device."""

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.engine import Engine
from levelfleet.algorithms.expert_iteration.lessons import Lessons
from levelfleet.algorithms.expert_iteration.views import (
    ACTION_SOURCES,
    MIRRORS,
    SIDE,
    SYMMETRIES,
    TURNS,
    VIEW_SPACES,
    Viewer,
)

_JITTER = 0.4
"""In pixels, as the locator may be a little off."""
_BRIGHTNESS, _TINT, _HAZE = 0.2, 0.08, 0.05


class Minibatch:
    """To the engine, an observation is just its row here, as the encoders fetch their own input."""

    def __init__(
        self, lessons: Lessons, size: int, augments: bool, engine: Engine, rng: np.random.Generator
    ) -> None:
        slots, tensor = rng.integers(len(lessons), size=size), engine.tensor
        drawn = {name: column[slots] for name, column in lessons.columns.items()}
        symmetries = rng.integers(np.where(drawn["quiet"], SYMMETRIES, MIRRORS)) * augments
        turned = np.arange(size)[:, None], ACTION_SOURCES[symmetries]
        self.targets = tensor(drawn["targets"][turned])
        self.moves = tensor(drawn["moves"][turned] @ TURNS[symmetries])
        self.goes_on = tensor(drawn["goes_on"][turned])
        self.places = tensor(_pixels(drawn["places"]))
        self._centres = tensor(_pixels(drawn["places"] + rng.normal(0, _JITTER, (size, 2))))
        self._symmetries, self._frames = tensor(symmetries), engine.send_stacks(slots, lessons)
        self._colours = tensor(_colours(rng, size, augments))

    def stacks_of(self, observations: np.ndarray | Tensor) -> np.ndarray | Tensor:
        return observations

    def views(self, viewer: Viewer, rows: Tensor) -> Tensor:
        frames = self._frames.index_select(0, rows)
        return self._recoloured(viewer(frames, self._centres[rows], self._symmetries[rows]), rows)

    def frames(self, rows: Tensor) -> Tensor:
        return self._recoloured(self._frames.index_select(0, rows).permute(0, 3, 1, 2) / 255, rows)

    def _recoloured(self, pictures: Tensor, rows: Tensor) -> Tensor:
        """Whole lines at a time, which is several times as quick as pixel by pixel."""
        lines = pictures.permute(0, 2, 3, 1)
        gains, shifts = self._colours[:, rows, None, : lines.shape[3]].repeat(1, 1, 1, SIDE)
        return torch.addcmul(shifts, lines.flatten(2), gains).view(lines.shape).permute(0, 3, 1, 2)


def _pixels(places: np.ndarray) -> np.ndarray:
    return np.rint(places).clip(0, SIDE - 1).astype(np.int64)


def _colours(rng: np.random.Generator, count: int, vary: bool) -> np.ndarray:
    """A gain and a shift for each channel of each view. Its mark stays as it is."""
    changes = np.zeros((2, count, VIEW_SPACES.frame_shape[2]), np.float32)
    changes[0] = 1
    if vary:
        brightness = rng.uniform(-_BRIGHTNESS, _BRIGHTNESS, (count, 1))
        changes[0, :, :3] += brightness + rng.normal(0, _TINT, (count, 3))
        changes[1, :, :3] = rng.normal(0, _HAZE, (count, 3))
    return changes
