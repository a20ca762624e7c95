"""What every agent has: an update, and state that goes into checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.engine.captured_step import CapturedStep, Objective
from levelfleet.algorithms.engine.optimizers import adam, clip_and_step, is_capturable
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.returns import gae
from levelfleet.algorithms.rewards import RewardShaper, novelty
from levelfleet.algorithms.samples import Columns, Samples
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.envs.replays import Replays
from levelfleet.policies.cuda.capture import is_safe_to_capture
from levelfleet.policies.networks.actor_critic import to_array
from levelfleet.spec import registry
from levelfleet.spec.agents import AgentSpec

SpecT = TypeVar("SpecT", bound=AgentSpec)


class ValueErrors(NamedTuple):
    """How far off the acting values were, at each step of a batch."""

    envs: np.ndarray
    levels: np.ndarray
    first: np.ndarray
    sizes: Tensor


class Agent(ABC, Generic[SpecT]):
    is_capturable: ClassVar[bool] = False
    """Whether its objectives may run as graphs. It is not inherited: each class vouches anew."""
    experience_depends_on: ClassVar[tuple[str, ...]] = (
        "gamma", "reward", "reward_scale", "novelty", "bootstrap_time_limits",
    )  # fmt: skip
    """Saved experience is dropped if a resume changes one of these options."""

    def __init__(
        self,
        spec: SpecT,
        engine: Engine,
        parts: Mapping[str, Part] = {},
        scores_levels: bool = False,
        replays: Mapping[str, Replays] = {},
    ) -> None:
        """`replays` holds those that the spec names, by their job."""
        self.spec, self.engine, self.network = spec, engine, engine.network
        self.parts, self.replays = list(parts.values()), replays
        self.scores_levels = scores_levels
        """If so, each update must leave `value_errors`, as `advantages` does."""
        self.value_errors: ValueErrors | None = None
        self.updates = 0
        """How many came before the one that is under way."""
        self.layers = nn.ModuleDict({**parts, **self.make_layers()}).to(engine.device)
        self.optimizers = self.make_optimizers()
        self._shape_rewards = RewardShaper(spec)
        self.captured: dict[tuple[Objective, str], CapturedStep | None] = {}
        """By objective and optimiser, with None for a step that runs eagerly."""

    @abstractmethod
    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        """Learns from the batch that the engine holds. `progress` is the budget's spent share."""

    @property
    def loss_scale(self) -> int:
        """Its loss is so many times the mean over steps. The losses of parts are scaled alike."""
        return 1

    def make_layers(self) -> dict[str, nn.Module]:
        """Those that only the learner needs. They are checkpointed, and trained unless frozen."""
        return {}

    def make_optimizers(self) -> dict[str, Optimizer]:
        return {"optimizer": adam(self.trained().values())}

    def trained(self) -> dict[str, nn.Parameter]:
        named = (*self.network.named_parameters(), *self.layers.named_parameters("layers"))
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def rewards(self, batch: Batch) -> np.ndarray:
        """Shaped as the spec says. It moves the running scale, so call it once for a batch."""
        rewards = self._shape_rewards(batch["rewards"], batch["first"][:, :-1], batch.envs)
        if self.spec.novelty:
            rewards += self.spec.novelty * novelty(batch.identities[batch.observations[:, 1:]])
        return rewards

    def rewards_and_discounts(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Shaped rewards, with the value beyond a time limit folded in where the spec says so."""
        tensor, cut = self.engine.tensor, batch["truncated"]
        rewards = tensor(self.rewards(batch))
        if self.spec.bootstrap_time_limits and cut.any():
            beyond = self._values_after(batch, batch.final_observations, cut, "final_memory")
            beyond = beyond * tensor(~batch["life_lost"][cut])
            rewards.view(-1)[tensor(np.flatnonzero(cut))] += self.spec.gamma * beyond
        return rewards, self.spec.gamma * tensor(batch.continues).float()

    def advantages(
        self, batch: Batch, rewards: Tensor, discounts: Tensor, gae_lambda: float
    ) -> Tensor:
        """GAE over the values that the actors recorded."""
        values = self.engine.tensor(batch["values"])
        last = self._values_after(batch, batch.observations[:, -1], np.s_[:, -1], "last_memory")
        next_values = torch.cat([values[:, 1:], last[:, None]], dim=1)
        advantages = gae(rewards, discounts, values, next_values, gae_lambda)
        if self.scores_levels:
            self.value_errors = ValueErrors(
                batch.envs, batch["levels"], batch["first"], advantages.abs()
            )
        return advantages

    def columns(self, batch: Batch, gae_lambda: float) -> Columns:
        """[envs, steps] of what a policy gradient needs, with the network's context."""
        names = ("actions", "log_probs", "values")
        columns = {name: self.engine.tensor(batch[name]) for name in names} | self.context(batch)
        advantages = self.advantages(batch, *self.rewards_and_discounts(batch), gae_lambda)
        targets = columns["values"] + advantages
        for part in self.parts:
            advantages = part.reshape(advantages)
        return columns | {"advantages": advantages, "targets": targets}

    def samples(self, batch: Batch, gae_lambda: float) -> Samples:
        """With the columns actions, log_probs, values, advantages and targets."""
        columns = self.columns(batch, gae_lambda)
        return Samples.of_rollouts(self.engine, batch.observations[:, :-1], columns)

    def context(self, batch: Batch) -> Columns:
        """What `ActorCritic.unroll_core` needs for the batch's steps."""
        arrays = {"skills": batch["skills"]} if self.network.skills else {}
        if self.network.memory_size:
            arrays |= {"memory": batch["memory"], "first": batch["first"][:, :-1]}
        return {name: self.engine.tensor(array) for name, array in arrays.items()}

    def minimise(
        self,
        objective: Objective,
        minibatch: Samples,
        progress: float,
        rng: np.random.Generator,
        optimizer: str = "optimizer",
    ) -> Metrics:
        """One step on the objective's term, as a graph where that is safe. Parts join the first
        optimiser's steps.

        The objective is a method. What varies reaches it only as the minibatch's columns, as
        layers that change in place, and through `at(schedule, progress)`.
        """
        has_parts = bool(self.parts) and optimizer == "optimizer"
        if (key := (objective, optimizer)) not in self.captured and self.engine.captures:
            self.captured[key] = self._capture(objective, self.optimizers[optimizer], has_parts)
        if captured := self.captured.get(key):
            self.engine.check_stop()
            drawn = rng.bit_generator.state
            if metrics := captured(minibatch, progress, self.engine.dropout_seed(rng)):
                return metrics
            rng.bit_generator.state = drawn  # a team's learners must go on drawing alike
            self.release_graphs()
            self.engine.warn("out of memory for a graph of the update, so it runs more slowly")
        terms = [objective(minibatch, progress)]
        if optimizer == "optimizer":
            return self.descend(terms, progress, rng)
        return self.step(self.optimizers[optimizer], terms, progress, rng)

    def release_graphs(self) -> None:
        """Frees their memory. Those steps run eagerly from now on."""
        for captured in filter(None, self.captured.values()):
            captured.release()
        self.captured = dict.fromkeys(self.captured)

    def descend(self, terms: Sequence[Term], progress: float, rng: np.random.Generator) -> Metrics:
        """One optimiser step on these terms and on those of the parts."""
        theirs = (term.times(self.loss_scale) for part in self.parts for term in part.terms(rng))
        return self.step(self.optimizers["optimizer"], [*terms, *theirs], progress, rng)

    def step(
        self, optimizer: Optimizer, terms: Sequence[Term], progress: float, rng: np.random.Generator
    ) -> Metrics:
        """One step on these terms alone, which moves that optimiser's parameters alone."""
        (group,) = optimizer.param_groups
        metrics = self.engine.backward(terms, rng, group["params"])
        rate = self.spec.learning_rate.at(progress)
        return metrics | {"grad_norm": clip_and_step(optimizer, self.spec.max_grad_norm, rate)}

    def acting_weights(self) -> Arrays:
        """A copy of what its policy's `load_weights` takes."""
        return self.network.weights()

    def start_from(self, weights: Arrays) -> None:
        """Another job's, before the first update."""
        self.network.load_weights(weights)

    def state(self) -> Arrays:
        """A copy of everything that training changes."""
        state = prefixed("network", self.network.weights())
        state |= {f"layers/{name}": to_array(v) for name, v in self.layers.state_dict().items()}
        if type(self).acting_weights is not Agent.acting_weights:
            state |= prefixed("policy", self.acting_weights())
        state |= prefixed("rewards", self._shape_rewards.state())
        for name, parameter in self.trained().items():
            for label, optimizer in self.optimizers.items():
                moments = optimizer.state.get(parameter, {})
                state |= {f"{label}/{name}/{key}": to_array(v) for key, v in moments.items()}
        return state

    def load_state(self, state: Arrays) -> None:
        self.network.load_weights(under("network", state))
        # A part may be added or left out when a job is resumed.
        layers = {name: torch.tensor(array) for name, array in under("layers", state).items()}
        self.layers.load_state_dict(layers, strict=False)
        self._shape_rewards.load_state(under("rewards", state))
        names = {parameter: name for name, parameter in self.trained().items()}
        for label, optimizer in self.optimizers.items():
            moments = {}
            for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
                if saved := under(f"{label}/{names[parameter]}", state):
                    moments[index] = {key: _laid_out_like(parameter, a) for key, a in saved.items()}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def experience(self) -> Iterator[Arrays] | None:
        """What it keeps of earlier batches, in pieces of a few megabytes at most.

        It is called along with `state`, but read only when the task stops, so it should be lazy.
        """
        return None

    def load_experience(self, pieces: Iterable[Arrays]) -> None:
        """It must keep none of them if reading one fails."""
        raise NotImplementedError

    def _capture(
        self, objective: Objective, optimizer: Optimizer, has_parts: bool
    ) -> CapturedStep | None:
        """A graph would silently freeze any of Python's numbers, so unknown code is left out."""
        if getattr(objective, "__self__", None) is not self:
            raise TypeError("an objective must be a method of its agent")
        obstacles = {
            "its parts draw their own samples": has_parts,
            "its agent does not set is_capturable": not vars(type(self)).get("is_capturable"),
            "a layer of its network does not set is_capturable": not is_safe_to_capture(
                self.network
            ),
            "its optimiser needs Python's numbers": not is_capturable(optimizer),
        }
        if found := [reason for reason, applies in obstacles.items() if applies]:
            self.engine.warn(f"the update is not captured, so it runs more slowly: {found[0]}")
            return None
        return CapturedStep(objective, optimizer, self.spec, self.engine, self.layers)

    def _values_after(
        self, batch: Batch, observations: np.ndarray, steps: Any, memory_name: str
    ) -> Tensor:
        """Of the observations that follow some steps, in the episodes of those steps."""
        network, tensor, blank = self.network, self.engine.tensor, np.zeros(len(observations))
        if not (network.memory_size or network.skills):
            return self.engine.values(observations)
        memory = tensor(batch[memory_name] if network.memory_size else blank)
        skills = tensor(batch["skills"][steps] if network.skills else blank)

        def value(members: Tensor, features: Tensor) -> Tensor:
            return network.heads(network.step(features, memory[members], skills[members])[0])[1]

        return self.engine.evaluate(observations, value)


def averaged(history: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for metrics in history for name in metrics)
    return {name: torch.stack([m[name] for m in history if name in m]).mean() for name in names}


def agent_class(spec: AgentSpec) -> type[Agent]:
    return registry.implementation(spec.implementation)


def _laid_out_like(parameter: Tensor, array: np.ndarray) -> Tensor:
    """Fused optimisers assume that a moment has its parameter's memory layout."""
    tensor = torch.tensor(array)
    return torch.empty_like(parameter).copy_(tensor) if array.ndim else tensor
