"""A user's module as an encoder."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.core.spaces import Spaces
from levelfleet.policies.networks.encoders import materialise, orthogonal, planes
from levelfleet.policies.networks.seeding import all_seeded, seeded
from levelfleet.spec.networks import OwnNetworkSpec


class Unpacker(nn.Module):
    """From scaled stacks to observations in their own shapes: a tensor, or dicts and tuples."""

    def __init__(self, spec: OwnNetworkSpec, spaces: Spaces, stack: int) -> None:
        super().__init__()
        self._parts, self._grids, self._has_fields = spaces.parts, spaces.grids, bool(spaces.fields)
        self._shapes = spaces.own_shapes(stack, spec.pool)
        self.shape = self._nested(self._shapes)
        is_grid = not spaces.fields and self._grids[0]
        self.input_shape = self._shapes[0] if is_grid else (stack, *spaces.frame_shape)
        self.is_channels_last = bool(spec.probed) and spec.findings.takes_channels_last
        """Convolutions are quicker on that, but `view` cannot flatten what they then give."""

    def forward(self, inputs: Tensor) -> Any:
        sizes, parts = [part.size for part in self._parts], []
        columns = inputs.split(sizes, dim=2) if self._has_fields else [inputs]
        for values, grid, shape in zip(columns, self._grids, self._shapes, strict=True):
            if not grid:
                parts.append(values.reshape(-1, *shape).contiguous())
                continue
            maps = planes(values.unflatten(2, grid).flatten(1, 2)) if self._has_fields else values
            parts.append(maps if self.is_channels_last else _row_major(maps))
        return self._nested(parts)

    def _nested(self, leaves: Sequence[Any]) -> Any:
        return _nested([(part.path, leaf) for part, leaf in zip(self._parts, leaves, strict=True)])


class OwnEncoder(nn.Module):
    """Checks what the module returns, and flattens it."""

    def __init__(self, spec: OwnNetworkSpec, unpacker: Unpacker, make: Callable[..., Any]) -> None:
        super().__init__()
        self._name, self._again = spec.name, partial(OwnEncoder, spec, unpacker, make)
        with all_seeded(int(torch.randint(2**32, ()))):
            self.module = make(deepcopy(unpacker.shape), **deepcopy(dict(spec.options)))
            if not isinstance(self.module, nn.Module):
                kind = type(self.module).__name__
                raise CodeError(f"{spec.name} must make a torch.nn.Module, not a {kind}")
            if spec.probed and spec.findings.is_lazy:
                materialise(nn.Sequential(unpacker, self), unpacker.input_shape)

    def forward(self, observations: Any) -> Tensor:
        count, features = tree_leaves(observations)[0].shape[0], self.module(observations)
        if not isinstance(features, Tensor):
            raise CodeError(
                f"{self._name} returns a {type(features).__name__}, but must return one tensor of "
                "features; leave out the layers for logits and values, as Levelfleet adds those"
            )
        if features.ndim < 2 or features.shape[0] != count:
            raise CodeError(
                f"{self._name} returns the shape {tuple(features.shape)} for a batch of {count}, "
                "but must return a row of features for each observation"
            )
        return features.flatten(1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OwnEncoder":
        """It is made anew, as a module may hold what cannot be copied."""
        with seeded(0):
            copy = self._again()
        copy.load_state_dict(state := self.state_dict())
        device = next((each.device for each in state.values()), None)
        return copy.to(device).train(self.training)


def own_encoder(spec: OwnNetworkSpec, unpacker: Unpacker) -> nn.Sequential:
    layers = nn.Sequential(OwnEncoder(spec, unpacker, load(spec.name)))
    if spec.adds_dense:
        layers.append(orthogonal(nn.Linear(spec.findings.width, spec.hidden))).append(nn.ReLU())
    return layers


def _row_major(maps: Tensor) -> Tensor:
    """With one channel, `contiguous` would keep strides that pass for channels last."""
    return maps.clone(memory_format=torch.contiguous_format)


def _nested(leaves: Sequence[tuple[tuple[str | int, ...], Any]]) -> Any:
    """A Tuple of which a part is left out becomes a dict, so that the rest keep their numbers."""
    if not leaves[0][0]:
        return leaves[0][1]
    keys = list(dict.fromkeys(path[0] for path, _ in leaves))
    inner = {key: _nested([(p[1:], leaf) for p, leaf in leaves if p[0] == key]) for key in keys}
    return tuple(inner.values()) if keys == list(range(len(keys))) else inner
