"""Quicker ways to compute what a plain layer does. They hold no weights of their own."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.policies.cuda.capture import needs_fixed_shapes

PATCH = 4


def fits_patches(shape: tuple[int, ...], dtype: str) -> bool:
    return len(shape) == 3 and dtype == "uint8" and shape[0] % PATCH == shape[1] % PATCH == 0


def is_eager_on_cpu(stacks: Tensor) -> bool:
    """Whether code may look at the bytes, which no graph, compiler or tracer could follow."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or needs_fixed_shapes()
    return stacks.is_cpu and not is_traced


def pixels_of(stacks: Tensor) -> np.ndarray | None:
    """Their bytes, where code may look at those."""
    with suppress(RuntimeError):  # torch.func hides them
        if stacks.dtype == torch.uint8 and is_eager_on_cpu(stacks):
            return stacks.numpy()
    return None


def to_floats(stacks: Tensor, scale: float) -> Tensor:
    """A scaled copy. NumPy makes it in one pass over memory, where torch takes two."""
    if (pixels := pixels_of(stacks)) is not None:
        return torch.from_numpy(np.multiply(pixels, np.float32(scale), dtype=np.float32))
    floats = stacks.to(torch.float32, copy=True)
    return floats if scale == 1 else floats.mul_(scale)


def patch_grid(height: int, width: int) -> tuple[int, int]:
    """The rows and columns of patches, less those that the second layer's windows never reach."""
    rows, columns = ((side // PATCH - 1) // 2 * 2 + 1 for side in (height, width))
    return rows, columns


def convolve_patches(layer: nn.Conv2d, stacks: Tensor) -> Tensor:
    """The Nature network's first layer (8x8, stride 4) on uint8 stacks, scaled by 1 / 255.

    It runs as a 2x2 convolution over patches of 4x4 pixels, which fills the vector units better.
    The scale goes into the weights, so pixels are converted once, and exactly even in bfloat16.
    """
    depth, height, width, channels = stacks.shape[1:]
    rows, columns = patch_grid(height, width)
    if is_eager_on_cpu(stacks):
        # Four bytes move at a time. torch has a quick gather only for float32.
        words = stacks.reshape(len(stacks), -1).view(torch.float32)
        order = _word_order(stacks.shape[1:], rows, columns)
        patches = words.index_select(1, order).view(torch.uint8)
    else:
        patches = _as_patches(stacks, rows, columns)
    device = stacks.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device)
    patches = patches.to(torch.bfloat16 if autocasts else layer.weight.dtype)
    weights = layer.weight.unflatten(1, (depth, channels)).permute(0, 1, 3, 4, 2)
    return nn.functional.conv2d(
        patches.reshape(len(stacks), rows, columns, -1).permute(0, 3, 1, 2),
        _as_patches(weights, 2, 2).permute(0, 3, 1, 2) / 255,
        layer.bias,
    )


def _as_patches(stacks: Tensor, rows: int, columns: int) -> Tensor:
    """[n, depth, height, width, channels] to [n, rows, columns, the values of a patch]."""
    grid = stacks[:, :, : rows * PATCH, : columns * PATCH]
    grid = grid.unflatten(3, (columns, PATCH)).unflatten(2, (rows, PATCH))
    return grid.permute(0, 2, 4, 1, 3, 5, 6).flatten(3)


@lru_cache(maxsize=8)
def _word_order(shape: torch.Size, rows: int, columns: int) -> Tensor:
    offsets = torch.arange(shape.numel()).view(1, *shape)
    return _as_patches(offsets, rows, columns).flatten()[::4] // 4
