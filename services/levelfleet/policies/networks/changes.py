"""Convolution that skips whatever is the same as in the batch's previous observation.

On a still background, most of a layer's windows hold what they held one row earlier. A layer's
output is then a table with a row for each window that changed, and a grid of row numbers. The
result and its gradient are those of the plain layers, up to rounding.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.policies.networks.kernels import PATCH, patch_grid, pixels_of

_FEWEST_ROWS = 16
# Beyond this share of its windows, a layer is quicker computed whole.
_MOST_CHANGED = 0.6
# A look at the first few rows tells a moving background at next to no cost.
_ROWS_PROBED, _MOST_CHANGED_IN_PROBE = 9, 0.8


def convolve_changes(layers: list[nn.Module], stacks: Tensor) -> tuple[Tensor, int] | None:
    """Runs as many of the Nature network's layers as gain by it, on uint8 stacks.

    It returns their output and their number, or None where not even the first would gain.
    """
    if (pixels := pixels_of(stacks)) is None or len(pixels) < _FEWEST_ROWS:
        return None
    pixels = np.ascontiguousarray(pixels)
    if _changed_windows(pixels[:_ROWS_PROBED])[1:].mean() > _MOST_CHANGED_IN_PROBE:
        return None
    changed = _changed_windows(pixels)
    if changed.mean() > _MOST_CHANGED:
        return None
    first, *later = (layer for layer in layers if isinstance(layer, nn.Conv2d))
    table, done = _first_layer(first, pixels, changed), 1
    for layer in later:
        size, stride = layer.kernel_size[0], layer.stride[0]
        if (wider := _in_any_window(changed, size, stride)).mean() > _MOST_CHANGED:
            break
        rows = _windows(_table_rows(changed)[:, None], wider, (size, size), (stride, stride))
        inputs = table.index_select(0, torch.from_numpy(rows.ravel())).view(len(rows), -1)
        weights = layer.weight.permute(0, 2, 3, 1).flatten(1)
        table, changed, done = _dense(inputs, weights, layer.bias), wider, done + 1
    maps = table.index_select(0, torch.from_numpy(_table_rows(changed).ravel()))
    return maps.view(*changed.shape, -1).permute(0, 3, 1, 2), 2 * done  # each with its ReLU


def _first_layer(layer: nn.Conv2d, pixels: np.ndarray, changed: np.ndarray) -> Tensor:
    depth, channels = pixels.shape[1], pixels.shape[4]
    windows = _windows(_words(pixels), changed, (2 * PATCH, 2 * channels), (PATCH, channels))
    weights = layer.weight.unflatten(1, (depth, channels)).permute(0, 1, 3, 4, 2).flatten(1)
    inputs = torch.from_numpy(windows.view(np.uint8)).to(layer.weight.dtype)
    return _dense(inputs, weights / 255, layer.bias)


def _dense(inputs: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    # Under autocast the table keeps its inputs' precision, as a row's gradient is a sum of many.
    return nn.functional.linear(inputs, weights, bias).to(inputs.dtype).relu_()


def _words(pixels: np.ndarray) -> np.ndarray:
    """[n, depth, height, words]. A row of a patch is one word of four bytes for each channel."""
    return pixels.reshape(*pixels.shape[:3], -1).view(np.uint32)


def _changed_windows(pixels: np.ndarray) -> np.ndarray:
    """[n, rows, columns] of the first layer. In the first observation, every one has changed."""
    count, _, height, width, channels = pixels.shape
    words = _words(pixels)
    differs = (words[1:] != words[:-1]).any(axis=1)
    patches = np.ones((count, height // PATCH, width // PATCH), bool)
    patches[1:] = _any_along(_any_along(differs, 1, PATCH, PATCH), 2, channels, channels)
    rows, columns = patch_grid(height, width)
    return _in_any_window(patches[:, :rows, :columns], 2, 1)


def _in_any_window(changed: np.ndarray, size: int, stride: int) -> np.ndarray:
    return _any_along(_any_along(changed, 1, size, stride), 2, size, stride)


def _any_along(flags: np.ndarray, axis: int, size: int, stride: int) -> np.ndarray:
    flags = flags.swapaxes(0, axis)
    last = len(flags) - size + 1
    found = flags[:last:stride].copy(order="K")
    for offset in range(1, size):
        found |= flags[offset : offset + last : stride]
    return found.swapaxes(0, axis)


def _table_rows(changed: np.ndarray) -> np.ndarray:
    """For each window, the table's row from when it last changed."""
    rows, places = np.zeros(changed.shape, np.int32), np.flatnonzero(changed)
    rows.ravel()[places] = np.arange(len(places))
    return np.maximum.accumulate(rows, axis=0, out=rows)


def _windows(
    values: np.ndarray, chosen: np.ndarray, size: tuple[int, int], stride: tuple[int, int]
) -> np.ndarray:
    """From [n, depth, height, width], a flat row for each chosen window."""
    corners, offsets = _places(values.shape[1:], chosen.shape[1:], size, stride)
    observation, window = np.divmod(np.flatnonzero(chosen), len(corners))
    starts = observation * values[0].size + corners[window]
    return values.take(starts[:, None] + offsets)


@lru_cache(maxsize=32)
def _places(
    shape: tuple[int, ...], grid: tuple[int, ...], size: tuple[int, int], stride: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Within one observation: where each window starts, and where its values are from there."""
    places = np.arange(np.prod(shape)).reshape(shape)
    corners = places[0, :: stride[0], :: stride[1]][: grid[0], : grid[1]]
    return corners.ravel(), places[:, : size[0], : size[1]].ravel()
