"""Still pictures of levels."""

import io

from PIL import Image

from levelfleet.envs.making import make_camera, make_env
from levelfleet.spec.envs import EnvSpec

_SIDE = 64


def first_frame(env: EnvSpec, level: int) -> bytes:
    """A small PNG. It is empty where the env cannot draw itself, or only with users' code."""
    try:
        env = env.without_wrappers()
        fits = (env.spaces.packed_shape, env.spaces.frame_dtype) == ((_SIDE, _SIDE, 3), "uint8")
        if fits and not env.single_env:  # a Gymnasium env may see pictures, and yet draw none
            pixels = make_env(env, 1, lambda slot: level).frames[0]  # far cheaper than a camera
        else:
            pixels = make_camera(env, level).render()
    except ValueError:
        return b""
    Image.fromarray(pixels).resize((_SIDE, _SIDE)).save(file := io.BytesIO(), "png")
    return file.getvalue()
