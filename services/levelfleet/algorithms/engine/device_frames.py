"""Frames on the learner's device, where minibatches are gathered by their numbers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import Frames
from levelfleet.policies.devices import staging
from levelfleet.policies.networks.actor_critic import ActorCritic

_BYTES_AT_ONCE = 4 << 20
# Each time limit adds a frame to a batch, and a new buffer would mean a new graph.
_HEADROOM = 1.125


@dataclass(frozen=True)
class DeviceFrames:
    """Observations whose numbers are tensors. Without `rows`, the frames are whole stacks."""

    frames: Tensor
    rows: Tensor | None = None

    def stacks_of(self, observations: Tensor) -> Tensor:
        return gather(self.frames, observations if self.rows is None else self.rows[observations])


def gather(frames: Tensor, rows: Tensor) -> Tensor:
    return frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def send_frames(
    frames: Frames,
    buffer: Tensor | None,
    network: ActorCritic,
    spread: Callable[[Callable[[int], Tensor], Sequence[int]], Iterator[Tensor]],
) -> Tensor:
    """Pools them into the buffer, or into a new one where that is too small.

    Threads copy parts to pinned memory, while those before are already on their way to a GPU.
    """
    device = next(network.parameters()).device
    size = max(_BYTES_AT_ONCE // (math.prod(frames.shape) * frames.dtype.itemsize), 1)

    def stage(begin: int) -> Tensor:
        rows = np.arange(begin, min(begin + size, len(frames)))
        staged = staging((len(rows), *frames.shape), frames.dtype, device)
        frames.gather(rows, staged.numpy())
        return network.shrink(staged) if device.type == "cpu" else staged

    begins = range(0, len(frames), size)
    for begin, staged in zip(begins, spread(stage, begins), strict=True):
        part = network.shrink(staged.to(device, non_blocking=True))
        if buffer is None or len(buffer) < len(frames):
            shape = (int(_HEADROOM * len(frames)), *part.shape[1:])
            buffer = torch.empty(shape, dtype=part.dtype, device=device)
        buffer[begin : begin + len(part)] = part
    assert buffer is not None
    return buffer
