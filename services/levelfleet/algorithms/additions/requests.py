"""Answers what a loss or a bonus asks for. Nothing else is computed."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from levelfleet.algorithms.engine import Encode, Engine
from levelfleet.algorithms.steps import Steps
from levelfleet.code.names import CodeError
from levelfleet.core.masks import masks_in
from levelfleet.policies.devices import autocast
from levelfleet.policies.networks.actor_critic import ActorCritic

Heads = Callable[[Tensor], tuple[Tensor, Tensor]]
_FROM_HEADS = {"logits", "log_probs", "entropy", "values"}


def sizes(network: ActorCritic) -> dict[str, Any]:
    return {
        "width": network.spec.hidden,
        "observation_shape": network.observation_shape,
        "action_count": network.spaces.actions,
    }


def to_encode(engine: Engine, steps: Steps, asked: Collection[str]) -> tuple[np.ndarray, Encode]:
    """The observations whose features `Requests` needs, its own before the next ones, and how."""
    network, needs_heads = engine.network, not _FROM_HEADS.isdisjoint(asked)
    wanted = [steps.observations.ravel()] if needs_heads or "features" in asked else []
    wanted += [steps.following.ravel()] if "next_features" in asked else []
    if not wanted:
        return steps.observations.ravel()[:1], lambda stacks: stacks.new_zeros(len(stacks), 1)
    only = None if "values" in asked else "policy"
    return np.concatenate(wanted), lambda stacks: network.encode(stacks, only)


class Requests:
    """Each public attribute answers the request of its name. Tensors have a row for each step."""

    def __init__(
        self,
        engine: Engine,
        heads: Heads,
        steps: Steps,
        encoded: Tensor,
        progress: float,
        rng: np.random.Generator,
    ) -> None:
        self._engine, self._network, self._heads = engine, engine.network, heads
        self._steps, self._encoded, self._count = steps, encoded, steps.observations.size
        self.progress, self.rng, self.device = progress, rng, engine.device
        self._given_next: list[Tensor] = []
        vars(self).update(sizes(engine.network))

    def answers(self, name: str, asked: Collection[str]) -> dict[str, Any]:
        columns = self._steps.columns
        if missing := [n for n in asked if n not in columns and n not in dir(self)]:
            raise CodeError(
                f"{name} asks for {missing[0]!r}, which this agent's minibatches lack; their "
                f"columns are {', '.join(columns)}"
            )
        return {n: _copied(columns[n]) if n in columns else getattr(self, n) for n in asked}

    @property
    def observations(self) -> Tensor:
        return self._inputs(self._steps.observations)

    @property
    def next_observations(self) -> Tensor:
        self._given_next.append(inputs := self._inputs(self._steps.following))
        return inputs

    @property
    def action_mask(self) -> Tensor:
        return self._masks(self._steps.observations)

    @property
    def next_action_mask(self) -> Tensor:
        return self._masks(self._steps.following)

    @property
    def features(self) -> Tensor:
        return self._encoded[: self._count, : self._network.spec.hidden].clone()

    @property
    def next_features(self) -> Tensor:
        return self._encoded[-self._count :, : self._network.spec.hidden].clone()

    @property
    def logits(self) -> Tensor:
        return self._outputs[0].clone()

    @property
    def values(self) -> Tensor:
        return self._outputs[1].clone()

    @property
    def log_probs(self) -> Tensor:
        return self._log_probs_and_entropy()[0]

    @property
    def entropy(self) -> Tensor:
        return self._log_probs_and_entropy()[1]

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self._network.named_parameters())

    def encode(self, observations: Tensor) -> Tensor:
        return self._run(self._network.encoder, observations)

    def network(self, observations: Tensor, action_mask: Any = None) -> tuple[Tensor, Tensor]:
        """Logits and values. An observation has the memory, skill and mask of its row's step."""
        encoders = filter(None, (self._network.encoder, self._network.value_encoder))
        parts = [self._run(encoder, observations) for encoder in encoders]
        if self._network.spaces.mask:
            parts.append(self._illegal(observations, action_mask, len(parts[0])))
        return self._through_heads(torch.cat(parts, dim=1))

    def _illegal(self, observations: Tensor, mask: Any, count: int) -> Tensor:
        if mask is None:
            if count != self._count:
                raise CodeError(
                    f"`network` got {count} observations for {self._count} steps, so it cannot "
                    "know their masks; pass action_mask= too, or action_mask=True to allow all"
                )
            is_next = any(observations is each for each in self._given_next)
            mask = self.next_action_mask if is_next else self.action_mask
        illegal = torch.as_tensor(mask, device=self.device) == 0
        return illegal.float().expand(count, self._network.spaces.actions)

    @cached_property
    def _outputs(self) -> tuple[Tensor, Tensor]:
        return self._through_heads(self._encoded[: self._count])

    def _log_probs_and_entropy(self) -> tuple[Tensor, Tensor]:
        actions = self._steps.columns["actions"]
        return self._network.distribution.log_prob_and_entropy(self._outputs[0], actions)

    def _stacks(self, observations: np.ndarray) -> Any:
        source = self._engine.batch if self._steps.source is None else self._steps.source
        return source.stacks_of(observations.ravel())

    def _inputs(self, observations: np.ndarray) -> Tensor:
        return self._network.prepare(self._engine.tensor(self._stacks(observations)))

    def _masks(self, observations: np.ndarray) -> Tensor:
        if not (spaces := self._network.spaces).mask:
            return torch.ones(self._count, spaces.actions, dtype=torch.bool, device=self.device)
        return self._engine.tensor(masks_in(spaces, self._stacks(observations)[:, -1]))

    def _run(self, encoder: nn.Module, observations: Tensor) -> Tensor:
        with autocast(self._engine.device, self._engine.bfloat16):
            # A user's network may change its input in place.
            is_own = self._network.unpacker is not None
            return encoder(tree_map(Tensor.clone, observations) if is_own else observations).float()

    def _through_heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if context := self._steps.context:
            if len(features) != self._count:
                raise CodeError(
                    f"with a core or skills, `network` takes one observation for each of the "
                    f"{self._count} steps, in their order, and not {len(features)}"
                )
            features = features.unflatten(0, self._steps.observations.shape)
            features = self._network.unroll_core(features, context)[0].flatten(0, -2)
        return self._heads(features)


def _copied(column: Tensor) -> Tensor:
    """Users' code may change it in place, and torch wants its indices as int64."""
    is_integer = not (column.is_floating_point() or column.dtype == torch.bool)
    return column.to(torch.int64 if is_integer else column.dtype, copy=True)
