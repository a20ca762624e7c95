"""One loss or bonus of a user: how it is made and called, and what it may return."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from levelfleet.algorithms.additions.requests import Requests
from levelfleet.algorithms.additions.signatures import option_parameters
from levelfleet.algorithms.engine import Metrics
from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.spec.schedules import Schedule


def made(name: str, options: Mapping[str, Any], sizes: Mapping[str, Any]) -> Any:
    """A function with its options, or an object of a class."""
    target, options = load(name), deepcopy(dict(options))
    if not isinstance(target, type):
        return partial(target, **options)
    taken = option_parameters(target)
    own = target(**{key: size for key, size in sizes.items() if taken.get(key)}, **options)
    held = () if isinstance(own, nn.Module) else getattr(own, "__dict__", {}).values()
    if any(isinstance(each, nn.Module | nn.Parameter) for each in held):
        raise CodeError(f"{name} has layers, so it must be an nn.Module for them to be trained")
    return own


class Call(NamedTuple):
    name: str
    """That of its metric."""
    function: Callable[..., Any]
    asks: list[str]
    weight: Schedule

    def loss(self, requests: Requests, count: int) -> tuple[Tensor, Metrics]:
        value, metrics = self._run(requests)
        if value.numel() != 1 and value.shape not in ((count,), (count, 1)):
            raise CodeError(
                f"{self.name} returned shape {tuple(value.shape)}, but a loss is one number, or "
                f"one for each of the {count} steps; look for shapes that broadcast, or take a mean"
            )
        # A plain 0 is how a loss says that it has nothing to add this time.
        if torch.is_grad_enabled() and not value.requires_grad and value.any():
            raise CodeError(
                f"{self.name} has no gradient, so it would train nothing; compute it from "
                "features, logits, values or layers of its own, with no detach, item or NumPy"
            )
        return value.mean(), metrics

    def bonus(self, requests: Requests, count: int) -> tuple[Tensor, Metrics]:
        value, metrics = self._run(requests)
        if value.shape not in ((count,), (count, 1)):
            raise CodeError(
                f"{self.name} returned shape {tuple(value.shape)}, but a bonus is one number for "
                f"each of the {count} steps"
            )
        return value.detach().ravel(), metrics

    def _run(self, requests: Requests) -> tuple[Tensor, Metrics]:
        result = self.function(**requests.answers(self.name, self.asks))
        has_metrics = isinstance(result, tuple) and len(result) == 2
        value, more = result if has_metrics and isinstance(result[1], Mapping) else (result, {})
        named = {self.name: value} | {f"{self.name}/{key}": each for key, each in more.items()}
        tensors = {name: _as_tensor(name, each, requests) for name, each in named.items()}
        # If the weights have diverged, the learner says so, and users' code is not to blame.
        broken = [
            name for name, each in tensors.items() if not each.isfinite().all() or not each.numel()
        ]
        if broken and all(each.isfinite().all() for each in requests.parameters.values()):
            raise CodeError(
                f"{broken[0]} is NaN or infinite; look for a division by 0, the logarithm of 0 or "
                "the mean of no steps"
            )
        return tensors[self.name], {name: each.detach().mean() for name, each in tensors.items()}


def _as_tensor(name: str, value: Any, requests: Requests) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float32, device=requests.device)
    except (TypeError, ValueError, RuntimeError):
        raise CodeError(
            f"{name} is a {type(value).__name__}; return a tensor, or a tensor and a dict of "
            "numbers to log"
        ) from None
