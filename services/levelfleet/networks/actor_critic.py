"""An encoder shared by a policy head and a value head."""

import threading
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.envs.base import Arrays, Spaces
from levelfleet.networks.encoders import make_encoder, orthogonal
from levelfleet.networks.kernels import convolve_patches, fits_patches
from levelfleet.spec.networks import NatureSpec, NetworkSpec

# Layers draw their first weights from torch's one global generator.
_initialisation = threading.Lock()
_MAX_INPUT = 10.0


class ActorCritic(nn.Module):
    """Observations are stacks, [batch, stack, *frame_shape], in the env's own dtype."""

    input_mean: Tensor
    input_scale: Tensor

    def __init__(self, spec: NetworkSpec, spaces: Spaces, frame_stack: int, seed: int = 0) -> None:
        super().__init__()
        self.spec, self.spaces, self.frame_stack = spec, spaces, frame_stack
        self._images = len(spaces.frame_shape) == 3
        shape = (frame_stack, *spaces.frame_shape)
        if self._images:
            height, width, channels = spaces.frame_shape
            shape = (frame_stack * channels, height // spec.pool, width // spec.pool)
        with _initialisation, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder = make_encoder(spec, shape)
            self.policy = orthogonal(nn.Linear(spec.hidden, spaces.actions), gain=0.01)
            self.value = orthogonal(nn.Linear(spec.hidden, 1), gain=1.0)
        self._takes_patches = (
            isinstance(spec, NatureSpec)
            and not spec.center
            and fits_patches(spaces.frame_shape, spaces.frame_dtype)
        )
        if spec.center:
            self.register_buffer("input_mean", torch.zeros(1, *shape))
            self.register_buffer("input_scale", torch.ones(()))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def encode(self, stacks: Tensor) -> Tensor:
        if not self._takes_patches:
            return self.encoder(self.prepare(stacks))
        first, *rest = self.encoder
        assert isinstance(first, nn.Conv2d)
        maps = convolve_patches(first, stacks)
        for layer in rest:
            maps = layer(maps)
        return maps

    def prepare(self, stacks: Tensor) -> Tensor:
        """The encoder's input. Nothing that is trained goes into it."""
        inputs = self._inputs(stacks)
        if self.spec.center:
            inputs = (inputs - self.input_mean).mul_(self.input_scale)
            inputs.clamp_(-_MAX_INPUT, _MAX_INPUT)
        return inputs

    def shrink(self, frames: Tensor) -> Tensor:
        """Pools frames, unless that is done. Wherever stacks are taken, they may be shrunk ones."""
        is_due = self._images and frames.shape[-3:] == self.spaces.frame_shape
        return _block_sums(frames, self.spec.pool) if is_due and self.spec.pool > 1 else frames

    def center_on(self, stacks: Tensor) -> None:
        """Makes what varies among these observations the input, at about unit size.

        One level's frames may differ in a few pixels, which the background would drown out.
        """
        inputs = self._inputs(stacks)
        self.input_mean.copy_(inputs.mean(dim=0, keepdim=True))
        self.input_scale.copy_(1 / (inputs - self.input_mean).std().clamp(min=0.02))

    def _inputs(self, stacks: Tensor) -> Tensor:
        scale = 255 if self.spaces.frame_dtype == "uint8" else 1
        if not self._images:
            return stacks.float() / scale
        stacks, scale = self.shrink(stacks), scale * self.spec.pool**2
        # A conversion that also moves values is many times slower than the two apart.
        pixels = stacks.permute(0, 2, 3, 1, 4).flatten(3).contiguous()
        inputs = pixels.to(torch.float32, copy=True).permute(0, 3, 1, 2)
        return inputs.mul_(1 / scale) if scale > 1 else inputs

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and values."""
        return self.policy(features), self.value(features).squeeze(-1)

    def forward(self, stacks: Tensor) -> tuple[Tensor, Tensor]:
        return self.heads(self.encode(stacks))

    def weights(self) -> Arrays:
        """A copy, which later updates do not touch."""
        return {name: to_array(tensor) for name, tensor in self.state_dict().items()}

    def load_weights(self, weights: Arrays) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


def _block_sums(stacks: Tensor, size: int) -> Tensor:
    """Over squares of pixels. Adding rows as small integers is several times as fast as pooling."""
    sums = stacks.short() if stacks.dtype == torch.uint8 else stacks
    for axis in (sums.ndim - 3, sums.ndim - 2):
        blocks = sums.shape[axis] // size
        parts = sums.narrow(axis, 0, blocks * size).unflatten(axis, (blocks, size)).unbind(axis + 1)
        sums = reduce(Tensor.add_, parts[2:], parts[0] + parts[1])
    return sums


def to_array(tensor: Tensor) -> np.ndarray:
    return np.array(tensor.detach().cpu().numpy(), order="C")


def sample_actions(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws from each row's softmax, by the Gumbel-max trick."""
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
