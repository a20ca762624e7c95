"""What every agent owes, however it learns: a policy, an update from a batch, and its state."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.rewards import RewardShaper, novelty
from levelfleet.code.names import CodeError, is_code_name
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.core.unroll import Unroll
from levelfleet.envs.replays import Replays
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.seeding import seeded, seeded_globals
from levelfleet.policies.policy import Policy
from levelfleet.spec.agents import BaseAgentSpec
from levelfleet.spec.training import TrainingSpec

SpecT = TypeVar("SpecT", bound=BaseAgentSpec)
Report = Mapping[str, Tensor | float]
"""An update's metrics. Tensors may stay on their device."""


class ProcessGroup(Protocol):
    """Learners that hold the same batch, and each take a share of every minibatch."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> None:
        """Replaces the tensor with the sum of every learner's."""


@dataclass(frozen=True)
class Setup:
    """What an agent and its parts are given."""

    job: TrainingSpec
    device: torch.device
    threads: int
    rng: Callable[..., np.random.Generator]
    """The task's random stream for a purpose and a place, as in `rng("agent", 3)`."""
    new_policy: Callable[[], Policy]
    new_network: Callable[[], ActorCritic]
    is_pretrained: bool
    """Whether its first weights came from another job, or from a search."""
    replays: Mapping[str, Replays]
    """Those that options called `replays` name, by their job."""
    read_file: Callable[[str], bytes]
    """From a path in the job's folder."""
    check_stop: Callable[[], None]
    """Raises once the task must stop. A long update should call it now and then."""
    warn: Callable[[str], None]
    group: ProcessGroup | None


class ValueErrors(NamedTuple):
    """How far off the acting values were, at each step of a batch."""

    envs: np.ndarray
    levels: np.ndarray
    first: np.ndarray
    sizes: Tensor


class BaseAgent(ABC, Generic[SpecT]):
    """The simplest subclass writes only `update`, which changes `self.policy` in place."""

    experience_depends_on: ClassVar[tuple[str, ...]] = (
        "gamma", "reward", "reward_scale", "novelty", "bootstrap_time_limits",
    )  # fmt: skip
    """Saved experience is dropped if a resume changes one of these options."""
    policy_class: ClassVar[type[Policy] | None] = None
    """How it acts, if it has no spec class to say so, and does not act as its base class does."""
    precision = "float32"
    pool_seconds = 0.0
    """The CPU time that threads of its own have spent."""
    value_errors: ValueErrors | None = None
    """Those of the last update, which the `plr` sampler needs."""
    updates = 0
    """How many came before the one that is under way."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.spec: SpecT = setup.job.algorithm  # type: ignore[assignment]
        self.reward_shaper = RewardShaper(self.spec, setup.job.games_of_envs)

    @abstractmethod
    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        """Learns from the batch. `progress` is the spent share of the budget."""

    @cached_property
    def policy(self) -> Policy:
        """The learner's copy, which is made when it is first asked for."""
        with seeded(int(self.setup.rng("network").integers(2**62))):
            return self.setup.new_policy().to(self.setup.device)

    def learn(self, unrolls: Sequence[Unroll], updates: int, progress: float) -> dict[str, float]:
        """Makes the update that follows `updates` others, and returns its metrics."""
        self.updates, began = updates, time.monotonic()
        batch, loaded = self.load_batch(unrolls, progress), time.monotonic()
        with self._seeded_for_users():
            report = self.update(batch, progress, self.setup.rng("update", updates))
        if not isinstance(report, Mapping):
            raise CodeError(f"the update of {self.spec.name} must return a dict of numbers to log")
        metrics = _as_floats({**report, **self.finish_batch(batch, progress)})
        ended = time.monotonic()
        return metrics | {"batch_seconds": loaded - began, "update_seconds": ended - loaded}

    def load_batch(self, unrolls: Sequence[Unroll], progress: float) -> Batch:
        return Batch(unrolls)

    def rewards(self, batch: Batch) -> np.ndarray:
        """Shaped as the spec says. It moves the running scale, so call it once for a batch."""
        rewards = self.reward_shaper(batch["rewards"], batch["first"][:, :-1], batch.envs)
        if self.spec.novelty:
            rewards += self.spec.novelty * novelty(batch.identities[batch.observations[:, 1:]])
        return rewards

    def finish_batch(self, batch: Batch, progress: float) -> Report:
        """Follows `update`, and may add metrics."""
        return {}

    def drop_batch(self) -> None:
        """Lets go of its frames, even after a failure: they are the actors' memory."""

    def acting_weights(self) -> Arrays:
        """A copy of what its policy's `load_weights` takes."""
        return self.policy.weights()

    def start_from(self, weights: Arrays) -> None:
        """Takes over a policy's weights, before the first update."""
        self.policy.load_weights(weights)

    def state(self) -> Arrays:
        """A copy of everything that training changes."""
        rewards = prefixed("rewards", self.reward_shaper.state())
        return prefixed("policy", self.acting_weights()) | rewards

    def load_state(self, state: Arrays) -> None:
        self.start_from(under("policy", state))
        self.reward_shaper.load_state(under("rewards", state))

    def experience(self) -> Iterator[Arrays] | None:
        """What it keeps of earlier batches, in chunks of a few megabytes at most.

        It is called along with `state`, but read only when the task stops, so it should be lazy.
        """
        return None

    def load_experience(self, chunks: Iterable[Arrays]) -> None:
        """It must keep none of them if reading one fails."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees its threads, and its memory on a GPU."""

    def _seeded_for_users(self) -> AbstractContextManager[None]:
        if not is_code_name(self.spec.name):
            return nullcontext()
        return seeded_globals(int(self.setup.rng("agent", 1, self.updates).integers(2**32)))


def _as_floats(report: Mapping[str, Any]) -> dict[str, float]:
    """Tensors are read in one go, which is an update's one wait for a GPU."""
    tensors = {name: value for name, value in report.items() if isinstance(value, Tensor)}
    read = torch.stack(list(tensors.values())).tolist() if tensors else []
    return {n: float(v) for n, v in {**report, **dict(zip(tensors, read, strict=True))}.items()}
