"""Encoders, an optional memory, and the heads of a policy and a value."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.spaces import Picture, Spaces
from levelfleet.policies.networks.changes import convolve_changes
from levelfleet.policies.networks.cores import Core
from levelfleet.policies.networks.distributions import (
    ILLEGAL,
    Categorical,
    Gaussian,
    GaussianHead,
    MultiCategorical,
)
from levelfleet.policies.networks.encoders import make_encoder, orthogonal, planes
from levelfleet.policies.networks.kernels import convolve_patches, fits_patches, to_floats
from levelfleet.policies.networks.macros import Macros
from levelfleet.policies.networks.moments import Moments
from levelfleet.policies.networks.own import Unpacker, own_encoder
from levelfleet.policies.networks.scaling import input_scaling
from levelfleet.policies.networks.seeding import seeded
from levelfleet.spec.networks import Heads, NatureSpec, NetworkSpec, OwnNetworkSpec

_MAX_INPUT = 10.0
_PLAIN_HEADS = Heads()


class ActorCritic(nn.Module):
    """Observations are stacks, [batch, stack, *packed_shape], in the env's own dtype.

    They go through `encode`, then `unroll_core` (or `step`) where there is memory or a skill, and
    then `heads`. With a separate critic, the features are the policy's followed by the value's.
    Where the env has action masks, those ride at the end of the features, and `heads` applies them.
    """

    input_mean: Tensor
    input_scale: Tensor
    frame_scale: Tensor | None
    frame_shift: Tensor

    def __init__(
        self,
        spec: NetworkSpec,
        spaces: Spaces,
        frame_stack: int,
        seed: int = 0,
        heads: Heads = _PLAIN_HEADS,
    ) -> None:
        super().__init__()
        self.spec, self.spaces, self.frame_stack, self.head_spec = spec, spaces, frame_stack, heads
        pictures = spaces.grids if spec.takes_grids else spaces.pictures
        self.picture = None if spaces.fields else pictures[0]
        """Also of one that is too small for convolutions."""
        if not (self.picture or spec.takes_grids) and len(spaces.frame_shape) == 3:
            self.picture = Picture(1, *spaces.frame_shape)
        self._is_channels_last = bool(self.picture and self.picture[1:] == spaces.frame_shape)
        shape = (frame_stack, *spaces.frame_shape)
        if self.picture:
            depth, height, width, channels = self.picture
            shape = (frame_stack * depth * channels, height // spec.pool, width // spec.pool)
        self.input_shape, trunks = shape, 1 + (spec.critic == "separate")
        self.unpacker = (
            Unpacker(spec, spaces, frame_stack) if isinstance(spec, OwnNetworkSpec) else None
        )
        self.observation_shape = self.unpacker.shape if self.unpacker else shape
        """That of what `prepare` gives, where `input_shape` is that of what `scaled` gives."""
        bounds = spaces.bounds if spaces.is_fitted else None
        with seeded(seed):
            self.encoder = self.new_encoder()
            head = partial(GaussianHead, bounds=bounds) if spaces.bounds else nn.Linear
            self.policy = orthogonal(head(spec.hidden, spaces.actions + heads.macros), gain=0.01)
            self.value = orthogonal(nn.Linear(spec.hidden, 1), gain=1.0)
            self.value_encoder = self.new_encoder() if trunks > 1 else None
            cores = [Core(spec.core, spec.hidden) for _ in range(trunks)] if spec.core else []
            self.skills = (
                nn.Embedding(heads.skills, 2 * trunks * spec.hidden) if heads.skills else None
            )
        self.cores, self.memory_size = nn.ModuleList(cores), spec.memory_size
        self.macros = Macros(spaces.actions, *heads[1:3]) if heads.macros else None
        self.distribution = (
            Gaussian(self.policy)
            if isinstance(self.policy, GaussianHead)
            else MultiCategorical(spaces.choices)
            if spaces.choices
            else Categorical(spaces.actions)
        )
        self.moments = Moments(shape) if spec.normalize else None
        scale, shift = input_scaling(spaces) or (None, None)
        self.register_buffer("frame_scale", scale, persistent=False)
        self.register_buffer("frame_shift", shift, persistent=False)
        self.takes_patches = (
            isinstance(spec, NatureSpec)
            and not (spec.center or spec.normalize)
            and self._is_channels_last
            and scale is None
            and fits_patches(spaces.frame_shape, spaces.frame_dtype)
        )
        if spec.center:
            self.register_buffer("input_mean", torch.zeros(1, *shape))
            self.register_buffer("input_scale", torch.ones(()))
        if not self.unpacker:
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def new_encoder(self) -> nn.Sequential:
        """In eval mode, with weights from torch's generator."""
        if isinstance(self.spec, OwnNetworkSpec) and self.unpacker:
            return own_encoder(self.spec, self.unpacker).eval()
        return make_encoder(self.spec, self.input_shape, self.spaces).eval()

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Only the encoders change: cuDNN would refuse the gradient of a core in eval mode."""
        changes = not self.spec.is_built_in and self.encoder.training != training
        encoders = [each for each in (self.encoder, self.value_encoder) if each and changes]
        for encoder in encoders:
            encoder.train(training)
        try:
            yield
        finally:
            for encoder in encoders:
                encoder.train(not training)

    def encode(self, stacks: Tensor, only: str | None = None) -> Tensor:
        """`only` the policy's or the value's features can be asked for; the others are zero."""
        features = self._encode(stacks, only)
        if not self.spaces.mask:
            return features
        return torch.cat([features, self.illegal(stacks).to(features.dtype)], dim=1)

    def illegal(self, stacks: Tensor) -> Tensor:
        """[batch, actions], with 1 where the newest frame's mask forbids an action."""
        return stacks[:, -1, -self.spaces.actions :]

    def split_masks(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the encoders made, and what is `illegal` if these features come with that."""
        width = self.spec.hidden * (2 if self.value_encoder else 1)
        if not self.spaces.mask or features.shape[-1] != width + self.spaces.actions:
            return features, None
        return features[..., :width], features[..., width:]

    def policy_features(self, features: Tensor) -> Tensor:
        """The part that the policy's head reads."""
        return features[..., : self.spec.hidden]

    def _encode(self, stacks: Tensor, only: str | None) -> Tensor:
        if not self.value_encoder:
            return self._run(self.encoder, stacks)
        encoders = {"policy": self.encoder, "value": self.value_encoder}
        run = {name: self._run(e, stacks) for name, e in encoders.items() if only in (None, name)}
        blank = torch.zeros_like(next(iter(run.values())))
        return torch.cat([run.get(name, blank) for name in encoders], dim=1)

    def embed(self, stacks: Tensor) -> Tensor:
        """What the policy's encoder makes of them, which is what auxiliary losses shape."""
        return self._run(self.encoder, stacks)

    def _run(self, encoder: nn.Sequential, stacks: Tensor) -> Tensor:
        if not self.takes_patches:
            return encoder(self.prepare(stacks))
        layers, stacks = list(encoder), self._frames(stacks)
        assert isinstance(layers[0], nn.Conv2d)
        skipped = convolve_changes(layers, stacks) if isinstance(layers[1], nn.ReLU) else None
        maps, done = skipped or (convolve_patches(layers[0], stacks), 1)
        for layer in layers[done:]:
            maps = layer(maps)
        return maps

    def _frames(self, stacks: Tensor) -> Tensor:
        if not (spaces := self.spaces).mask:
            return stacks
        return (
            stacks[..., : -spaces.actions]
            .reshape(-1, self.frame_stack, *spaces.frame_shape)
            .contiguous()
        )

    def unroll_core(self, features: Tensor, context: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The features that the heads read, and the memory after them.

        A core takes [rows, steps, width], with each row's starting `memory` and each step's `first`
        in the context. A policy with skills takes each step's `skills`.
        """
        memory = features.new_empty(features.shape[0], 0)
        if not (self.cores or self.skills):
            return features, memory
        features, illegal = self.split_masks(features)
        if count := len(self.cores):
            inputs = zip(
                self.cores, features.chunk(count, 2), context["memory"].chunk(count, 1), strict=True
            )
            outputs, memories = zip(*(c(f, m, context["first"]) for c, f, m in inputs), strict=True)
            features, memory = torch.cat(outputs, dim=2), torch.cat(memories, dim=1)
        if self.skills:
            gain, shift = (0.5 * self.skills(context["skills"].long())).chunk(2, dim=-1)
            features = features * (1 + gain) + shift
        return features if illegal is None else torch.cat([features, illegal], dim=-1), memory

    def step(self, features: Tensor, memory: Tensor, skills: Tensor) -> tuple[Tensor, Tensor]:
        """`unroll_core` for one step. The caller clears the memory between episodes."""
        if not (self.cores or self.skills):
            return features, memory
        first = features.new_zeros(features.shape[0], 1, dtype=torch.bool)
        context = {"memory": memory, "first": first, "skills": skills[:, None]}
        features, memory = self.unroll_core(features[:, None], context)
        return features[:, 0], memory

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's outputs, which `distribution` reads, and values."""
        features, illegal = self.split_masks(features)
        for_policy, for_value = features.chunk(2, dim=-1) if self.value_encoder else (features,) * 2
        outputs = self.policy(for_policy)
        if illegal is not None:
            outputs = outputs.masked_fill(illegal > 0, ILLEGAL)
        elif self.spaces.mask:
            raise ValueError("`heads` needs the action masks: give it features from `encode`")
        return outputs, self.value(for_value).squeeze(-1)

    def forward(self, stacks: Tensor) -> tuple[Tensor, Tensor]:
        """`heads` of a reactive network."""
        return self.heads(self.encode(stacks))

    def prepare(self, stacks: Tensor) -> Any:
        """The encoder's input. Nothing that is trained goes into it."""
        inputs = self.scaled(stacks)
        if self.spec.center:
            inputs = (inputs - self.input_mean).mul_(self.input_scale)
            inputs.clamp_(-_MAX_INPUT, _MAX_INPUT)
        inputs = self.moments(inputs, _MAX_INPUT) if self.moments else inputs
        return self.unpacker(inputs) if self.unpacker else inputs

    def shrink(self, frames: Tensor) -> Tensor:
        """Pools frames, unless that is done. Wherever stacks are taken, they may be shrunk ones."""
        can_be_early = self._is_channels_last and self.frame_scale is None
        is_due = can_be_early and frames.shape[-3:] == self.spaces.frame_shape
        return block_sums(frames, self.spec.pool) if is_due and self.spec.pool > 1 else frames

    def center_on(self, stacks: Tensor) -> None:
        """Makes what varies among these observations the input, at about unit size.

        One level's frames may differ in a few pixels, which the background would drown out.
        """
        inputs = self.scaled(stacks)
        self.input_mean.copy_(inputs.mean(dim=0, keepdim=True))
        self.input_scale.copy_(1 / (inputs - self.input_mean).std().clamp(min=0.02))

    def scaled(self, stacks: Tensor) -> Tensor:
        """Floats in `input_shape`, with pixels from 0 to 1."""
        stacks, scale = self._frames(stacks), 255 if self.spaces.frame_dtype == "uint8" else 1
        if self.frame_scale is not None:
            stacks, scale = stacks * self.frame_scale + self.frame_shift, 1
        if not self.picture:
            return stacks.float() / scale
        if not self._is_channels_last:
            stacks = stacks.reshape(-1, self.frame_stack * self.picture.planes, *self.picture[1:])
        if self.spec.pool > 1 and stacks.shape[2] == self.picture.height:
            stacks = block_sums(stacks, self.spec.pool)
        scale *= self.spec.pool**2
        # A conversion that also moves values is many times slower than the two apart.
        pixels = planes(stacks) if stacks.shape[1] > 1 else stacks[:, 0].permute(0, 3, 1, 2)
        return to_floats(pixels, 1 / scale)

    def policy_and_value_parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Those that are trained. The second are those that only a separate critic uses."""
        assert self.value_encoder
        critic = list(nn.ModuleList([self.value_encoder, *self.cores[1:], self.value]).parameters())
        policy = [each for each in self.parameters() if each not in set(critic)]
        return [p for p in policy if p.requires_grad], [p for p in critic if p.requires_grad]

    def weights(self) -> Arrays:
        """A copy, which later updates do not touch."""
        return {name: to_array(tensor) for name, tensor in self.state_dict().items()}

    def load_weights(self, weights: Arrays) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


def block_sums(stacks: Tensor, size: int) -> Tensor:
    """Over squares of pixels. Adding rows as small integers is several times as fast as pooling."""
    sums = stacks.short() if stacks.dtype == torch.uint8 else stacks
    for axis in (sums.ndim - 3, sums.ndim - 2):
        blocks = sums.shape[axis] // size
        parts = sums.narrow(axis, 0, blocks * size).unflatten(axis, (blocks, size)).unbind(axis + 1)
        sums = reduce(Tensor.add_, parts[2:], parts[0] + parts[1])
    return sums


def to_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # NumPy has none
    return np.array(tensor.detach().cpu().numpy(), order="C")
