"""What every agent has: an acting step, an update, and state that goes into checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.returns import gae
from levelfleet.algorithms.rewards import RewardShaper, novelty
from levelfleet.envs.base import Arrays
from levelfleet.networks.actor_critic import ActorCritic, sample_actions, to_array
from levelfleet.spec.agents import AgentSpec
from levelfleet.tensor_files import prefixed, under

SpecT = TypeVar("SpecT", bound=AgentSpec)


class Part(Protocol):
    """An auxiliary loss, added to each of an agent's optimiser steps."""

    def begin_update(self, rng: np.random.Generator) -> None: ...

    def term(self, progress: float, rng: np.random.Generator) -> Term: ...


class ValueErrors(NamedTuple):
    """How far off the acting values were, at each step of a batch."""

    envs: np.ndarray
    levels: np.ndarray
    first: np.ndarray
    sizes: Tensor


class Agent(ABC, Generic[SpecT]):
    def __init__(
        self, spec: SpecT, engine: Engine, parts: Sequence[Part] = (), scores_levels: bool = False
    ) -> None:
        self.spec, self.engine, self.parts = spec, engine, parts
        self.scores_levels = scores_levels
        """If so, each update must leave `value_errors`, as `advantages` does."""
        self.value_errors: ValueErrors | None = None
        self.network = engine.network
        self.optimizer = self.make_optimizer()
        self._shape_rewards = RewardShaper(spec)

    @staticmethod
    def act(network: ActorCritic, features: Tensor, rng: np.random.Generator) -> Arrays:
        """Runs on actors. Returns `actions`, and what else the unroll records for each step."""
        logits, values = network.heads(features)
        log_probs = logits.log_softmax(dim=1).numpy()
        actions = sample_actions(log_probs, rng)
        return {
            "actions": actions.astype(np.int32),
            "log_probs": log_probs[np.arange(len(actions)), actions],
            "values": values.numpy(),
        }

    @abstractmethod
    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        """Learns from the batch that the engine holds. `progress` is the budget's spent share."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), eps=1e-5, fused=True)

    def rewards_and_discounts(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Shaped rewards, with the value beyond a time limit folded in where the spec says so."""
        tensor, first = self.engine.tensor, batch["first"]
        rewards = tensor(self._shape_rewards(batch["rewards"], first[:, :-1], batch.envs))
        if self.spec.novelty:
            rewards += self.spec.novelty * tensor(novelty(batch.observations[:, 1:]))
        if self.spec.bootstrap_time_limits and len(batch.final_observations):
            beyond = self.engine.values(batch.final_observations)
            beyond = beyond * tensor(~batch["life_lost"][batch["truncated"]])
            rewards.view(-1)[tensor(np.flatnonzero(batch["truncated"]))] += self.spec.gamma * beyond
        goes_on = ~(first[:, 1:] | batch["life_lost"])
        return rewards, self.spec.gamma * tensor(goes_on).float()

    def advantages(
        self, batch: Batch, rewards: Tensor, discounts: Tensor, gae_lambda: float
    ) -> Tensor:
        """GAE over the values that the actors recorded."""
        values = self.engine.tensor(batch["values"])
        last_values = self.engine.values(batch.observations[:, -1])
        next_values = torch.cat([values[:, 1:], last_values[:, None]], dim=1)
        advantages = gae(rewards, discounts, values, next_values, gae_lambda)
        if self.scores_levels:
            self.value_errors = ValueErrors(
                batch.envs, batch["levels"], batch["first"], advantages.abs()
            )
        return advantages

    def descend(self, terms: Sequence[Term], progress: float, rng: np.random.Generator) -> Metrics:
        """One optimiser step on these terms and on those of the parts."""
        terms = [*terms, *(part.term(progress, rng) for part in self.parts)]
        metrics = self.engine.backward(terms, rng)
        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.spec.max_grad_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.spec.learning_rate.at(progress)
        self.optimizer.step()
        return metrics | {"grad_norm": norm}

    def state(self) -> Arrays:
        """A copy of everything that training changes."""
        state = prefixed("network", self.network.weights())
        state |= prefixed("rewards", self._shape_rewards.state())
        for name, parameter in self.network.named_parameters():
            moments = self.optimizer.state.get(parameter, {})
            state |= {f"optimizer/{name}/{key}": to_array(v) for key, v in moments.items()}
        return state

    def load_state(self, state: Arrays) -> None:
        self.network.load_weights(under("network", state))
        self._shape_rewards.load_state(under("rewards", state))
        moments = {}
        for index, (name, parameter) in enumerate(self.network.named_parameters()):
            if saved := under(f"optimizer/{name}", state):
                moments[index] = {key: _laid_out_like(parameter, a) for key, a in saved.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def averaged(history: Sequence[Metrics]) -> Metrics:
    return {name: torch.stack([metrics[name] for metrics in history]).mean() for name in history[0]}


def agent_class(spec: AgentSpec) -> type[Agent]:
    module, _, name = spec.implementation.partition(":")
    return getattr(import_module(module), name)


def _laid_out_like(parameter: Tensor, array: np.ndarray) -> Tensor:
    """Fused optimisers assume that a moment has its parameter's memory layout."""
    tensor = torch.tensor(array)
    return torch.empty_like(parameter).copy_(tensor) if array.ndim else tensor
