"""Still pictures of levels."""

import io

import numpy as np
from PIL import Image

from levelfleet.core.errors import BadInput
from levelfleet.envs.cameras import make_camera
from levelfleet.envs.making import make_env
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.spec.envs import EnvSpec

_SIDE = 64


def first_frame(env: EnvSpec, level: int) -> bytes:
    """A small PNG. It is blank where the env cannot draw itself."""
    if isinstance(env, ProcgenSpec):
        pixels = make_env(env, 1, lambda slot: level).frames[0]
    else:
        try:
            pixels = make_camera(env, level).picture()
        except BadInput:
            pixels = np.zeros((1, 1, 3), np.uint8)
    Image.fromarray(pixels).resize((_SIDE, _SIDE)).save(file := io.BytesIO(), "png")
    return file.getvalue()
