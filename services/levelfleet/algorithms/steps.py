"""Steps as users' losses and bonuses see them, wherever an agent got them from."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from torch import Tensor

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Observations
from levelfleet.algorithms.samples import Columns


class Steps(NamedTuple):
    observations: np.ndarray
    """Their numbers: flat, or [rows, steps] of whole rollouts."""
    following: np.ndarray
    """Likewise, where each step led. A terminal state has no observation, so the step's own stands
    in, and no loss ever pairs two episodes."""
    columns: Columns
    """By the names of requests, with a row for each step."""
    context: Mapping[str, Tensor] = MappingProxyType({})
    """What `ActorCritic.unroll_core` needs."""
    source: Observations | None = None


class Rollouts:
    """A batch's steps, which are numbered env by env in order of time."""

    def __init__(self, engine: Engine, batch: Batch, context: Columns) -> None:
        self._engine, self._context = engine, context
        own, dones, cut = batch.observations[:, :-1], batch["first"][:, 1:], batch["truncated"]
        self._own, self._following = own, np.where(dones, own, batch.observations[:, 1:])
        self._following[cut] = batch.final_observations
        self.numbers = np.arange(own.size).reshape(own.shape)
        arrays = {name: batch[name] for name in ("actions", "rewards", "levels")}
        arrays |= {f"old_{name}": batch[name] for name in ("log_probs", "values")}
        arrays |= {"dones": dones, "terminated": dones & ~cut}
        arrays["envs"] = batch.envs[:, None].repeat(own.shape[1], axis=1)
        self._columns = {name: engine.tensor(array).flatten(0, 1) for name, array in arrays.items()}

    def take(self, numbers: np.ndarray) -> Steps:
        """A network with memory needs whole rows of `numbers`."""
        at = self._engine.tensor(numbers)
        context = {
            name: each[at[:, 0] // self.numbers.shape[1]] if name == "memory" else each.ravel()[at]
            for name, each in self._context.items()
        }
        columns = {name: each[at.ravel()] for name, each in self._columns.items()}
        return Steps(self._own.ravel()[numbers], self._following.ravel()[numbers], columns, context)

    def draw(self, count: int, rng: np.random.Generator) -> Steps:
        """About so many, in order."""
        units = self.numbers if "memory" in self._context else self.numbers.ravel()
        chosen = rng.permutation(len(units))[: max(count // units[0].size, 1)]
        return self.take(units[np.sort(chosen)])
