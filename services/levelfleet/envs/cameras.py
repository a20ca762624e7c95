"""Twins of the envs that show a game as people see it, and not as a policy does.

A twin that starts from the same seed and takes the same actions plays the same episode.
"""

from typing import Any, Protocol

import numpy as np

from levelfleet.core.errors import BadInput
from levelfleet.core.spaces import Spaces
from levelfleet.envs.atari.spec import AtariSpec
from levelfleet.envs.base import Step
from levelfleet.envs.gym.env import GymEnv, GymGroup
from levelfleet.envs.gym.spec import GymSpec
from levelfleet.envs.procgen.env import GeneratedAssetsEnv
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.spec.envs import EnvSpec


class Camera(Protocol):
    """An env with one slot."""

    frames_per_second: float

    def step(self, actions: np.ndarray) -> Step: ...

    def picture(self) -> np.ndarray:
        """RGB, of the state that the next action is played on."""


def make_camera(spec: EnvSpec, env_seed: int) -> Camera:
    arguments: Any = spec, 1, lambda slot: env_seed, 0
    if isinstance(spec, AtariSpec):
        from levelfleet.envs.atari.env import AtariCamera
        from levelfleet.envs.atari.variant import AtariVariantCamera

        camera = (AtariVariantCamera if spec.is_variant else AtariCamera)(*arguments)
        camera.frames_per_second = 60 / spec.frame_skip
        return camera
    return _ProcgenCamera(*arguments) if isinstance(spec, ProcgenSpec) else _GymCamera(*arguments)


class _ProcgenCamera(GeneratedAssetsEnv):
    frames_per_second = 15.0
    _has_pictures = True

    def picture(self) -> np.ndarray:
        return self._singles[0].pictures[0].copy()


class _GymCamera(GymEnv):
    _group: GymGroup

    def _open(self, rng: np.random.Generator) -> Spaces:
        plain: GymSpec = self._spec
        options = plain.options | {"render_mode": "rgb_array"}
        self._spec = plain.model_copy(update={"options": options})
        try:
            spaces = super()._open(rng)
        except (TypeError, ValueError, AssertionError):
            raise self._cannot_draw() from None
        self.frames_per_second = float(self._group.envs[0].metadata.get("render_fps") or 15)
        return spaces

    def picture(self) -> np.ndarray:
        try:
            picture = self._group.envs[0].render()
        except Exception as error:
            raise self._cannot_draw(f": {error}") from None
        if getattr(picture, "ndim", None) != 3:
            raise self._cannot_draw()
        return np.asarray(picture, np.uint8)

    def _cannot_draw(self, reason: str = "") -> BadInput:
        return BadInput(f"{self._spec.id} cannot draw itself with render_mode rgb_array{reason}")
