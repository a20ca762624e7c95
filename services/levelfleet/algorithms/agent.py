"""The agent that learns by gradients: from rollouts to advantages, and from a loss to a step.

Rollouts go through `load_batch`, a subclass's `update` and `finish_batch`. An update takes its
`samples` from the batch, and gives a loss over each minibatch of them to `minimise` or `descend`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from levelfleet.algorithms.additions import Additions
from levelfleet.algorithms.base import BaseAgent, Report, Setup, ValueErrors
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.captured_step import CapturedStep, Objective
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.engine.optimizers import adam, clip_and_step, is_capturable
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.returns import gae
from levelfleet.algorithms.samples import Columns, Samples, samples_behind
from levelfleet.algorithms.steps import Steps
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.core.unroll import Unroll
from levelfleet.policies.cuda.capture import is_safe_to_capture
from levelfleet.policies.networks.actor_critic import to_array
from levelfleet.spec import registry
from levelfleet.spec.agents import AgentSpec

SpecT = TypeVar("SpecT", bound=AgentSpec)
_MOST_VALUES_OBSERVED = 4_000_000


class Agent(BaseAgent[SpecT]):
    is_capturable: ClassVar[bool] = False
    """Whether its objectives may run as graphs. It is not inherited: each class vouches anew."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = setup.new_network()
        self.engine = engine = Engine(self.network, setup)
        self.precision = "bfloat16" if engine.bfloat16 else "float32"
        parts: dict[str, Part] = {
            name: registry.implementation(spec.implementation)(spec, engine, setup)
            for name, spec in self.spec.parts.items()
        }
        self.additions = Additions(engine, setup, self.heads)
        self.parts = [*parts.values(), *self.additions.parts]
        layers = {**parts, **self.additions.layers, **self.make_layers()}
        self.layers = nn.ModuleDict(layers).to(setup.device)
        self.optimizers = self.make_optimizers()
        self.scores_levels = setup.job.sampler.name == "plr"
        """If so, each update must leave `value_errors`, as `advantages` does."""
        self.captured: dict[tuple[Objective, str], CapturedStep | None] = {}
        """By objective and optimiser, with None for a step that runs eagerly."""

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

    def learn(self, unrolls: Sequence[Unroll], updates: int, progress: float) -> dict[str, float]:
        """In train mode, but for what goes through `Engine.evaluate`."""
        with self.network.in_mode(training=True):
            return super().learn(unrolls, updates, progress)

    def load_batch(self, unrolls: Sequence[Unroll], progress: float) -> Batch:
        batch = Batch(unrolls, merges=not self.engine.captures)
        if self.network.spec.center and not (self.updates or self.setup.is_pretrained):
            self.network.center_on(self.engine.tensor(batch.sample_stacks(256)))
        self.engine.load(batch)
        self.additions.begin_update(batch, self.context, self.updates, progress)
        for number, part in enumerate(self.parts):
            part.begin_update(batch, progress, self.setup.rng("parts", self.updates, number))
        return batch

    def rewards(self, batch: Batch) -> np.ndarray:
        return self.additions.added_to(super().rewards(batch))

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
            steps = batch.envs, batch["levels"], batch["first"]
            self.value_errors = ValueErrors(*steps, advantages.abs())
        return advantages

    def columns(self, batch: Batch, gae_lambda: float) -> Columns:
        """[envs, steps] of what a policy gradient needs, with the network's context."""
        names = ("actions", "log_probs", "values")
        columns = {name: self.engine.tensor(batch[name]) for name in names} | self.context(batch)
        advantages = self.advantages(batch, *self.rewards_and_discounts(batch), gae_lambda)
        targets = columns["values"] + advantages
        for part in self.parts:
            advantages = part.reshape(advantages)
        if self.additions.losses:  # so that a minibatch says which steps it holds
            columns["steps"] = self.engine.tensor(self.additions.rollouts.numbers)
        return columns | {"advantages": advantages, "targets": targets}

    def samples(self, batch: Batch, gae_lambda: float) -> Samples:
        """With the columns actions, log_probs, values, advantages and targets."""
        columns = self.columns(batch, gae_lambda)
        return Samples(self.engine, batch.observations[:, :-1], columns).as_steps()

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
        """One step on the objective's term, as a graph where that is safe. Parts and users' losses
        join the first optimiser's steps.

        The objective is a method. What varies reaches it only as the minibatch's columns, as
        layers that change in place, and through `at(schedule, progress)`.
        """
        has_losses = self._has_losses(optimizer)
        has_parts = has_losses or (bool(self.parts) and optimizer == "optimizer")
        if (key := (objective, optimizer)) not in self.captured and self.engine.captures:
            self.captured[key] = self._capture(objective, self.optimizers[optimizer], has_parts)
        if captured := self.captured.get(key):
            self.engine.check_stop()
            drawn = rng.bit_generator.state
            if metrics := captured(minibatch, progress, self.engine.dropout_seed(rng)):
                return metrics
            rng.bit_generator.state = drawn  # several learners must go on drawing alike
            self.release_graphs()
            self.engine.warn("out of memory for a graph of the update, so it runs more slowly")
        terms = [objective(minibatch, progress)]
        if optimizer == "optimizer":
            return self.descend(terms, progress, rng, minibatch)
        terms += self.own_terms(terms, minibatch) if has_losses else []
        return self.step(self.optimizers[optimizer], terms, progress, rng)

    def release_graphs(self) -> None:
        """Frees their memory. Those steps run eagerly from now on."""
        for captured in filter(None, self.captured.values()):
            captured.release()
        self.captured = dict.fromkeys(self.captured)

    def descend(
        self,
        terms: Sequence[Term],
        progress: float,
        rng: np.random.Generator,
        minibatch: Samples | None = None,
    ) -> Metrics:
        """One optimiser step on these terms, on those of the parts and on users' losses."""
        theirs = (term.times(self.loss_scale) for part in self.parts for term in part.terms(rng))
        terms = [*terms, *theirs]
        own = self.own_terms(terms, minibatch)
        metrics = self.step(self.optimizers["optimizer"], [*terms, *own], progress, rng)
        self.additions.check_gradient(metrics["grad_norm"], metrics)
        return metrics

    def own_terms(self, terms: Sequence[Term], minibatch: Samples | None = None) -> list[Term]:
        """Users' losses, on the steps of these terms."""
        if not self.additions.losses:
            return []
        return [self.additions.term(self.steps_of(terms, minibatch)).times(self.loss_scale)]

    def steps_of(self, terms: Sequence[Term], minibatch: Samples | None) -> Steps:
        """What users' losses see. Override it to learn from other steps than the batch's."""
        return self.additions.steps_of(samples_behind(terms) or minibatch)

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """What users' losses and bonuses get as `logits` and `values`."""
        return self.network.heads(features)

    def values(self, observations: np.ndarray) -> Tensor:
        """What a reactive policy would now record for a flat array of observations."""
        return self.engine.values(observations)

    def step(
        self, optimizer: Optimizer, terms: Sequence[Term], progress: float, rng: np.random.Generator
    ) -> Metrics:
        """One step on these terms alone, which moves that optimiser's parameters alone."""
        (group,) = optimizer.param_groups
        metrics = self.engine.backward(terms, rng, group["params"])
        rate = self.spec.learning_rate.at(progress)
        return metrics | {"grad_norm": clip_and_step(optimizer, self.spec.max_grad_norm, rate)}

    def finish_batch(self, batch: Batch, progress: float) -> Report:
        # Weights can be finite, and yet so large that the next pass is not.
        value = self.values(batch.observations[:4, -1]).mean()
        # Only now, so that the update saw each observation just as the actors did.
        if moments := self.network.moments:
            seen = batch.observations[:, :-1].ravel()
            stride = -(-seen.size * moments.mean.numel() // _MOST_VALUES_OBSERVED)
            stacks = self.engine.tensor(batch.stacks_of(seen[::stride]))
            moments.observe(self.network.scaled(stacks))
        self.pool_seconds = self.engine.pool_seconds
        rate = self.spec.learning_rate.at(progress)
        return {"value": value, "learning_rate": rate, **self.additions.finish_batch()}

    def drop_batch(self) -> None:
        for holder in (self.engine, *self.parts):
            vars(holder).pop("batch", None)

    def acting_weights(self) -> Arrays:
        return self.network.weights()

    def start_from(self, weights: Arrays) -> None:
        self.network.load_weights(weights)

    def state(self) -> Arrays:
        state = prefixed("network", self.network.weights())
        state |= {f"layers/{name}": to_array(v) for name, v in self.layers.state_dict().items()}
        if type(self).acting_weights is not Agent.acting_weights:
            state |= prefixed("policy", self.acting_weights())
        state |= prefixed("rewards", self.reward_shaper.state())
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
        self.reward_shaper.load_state(under("rewards", state))
        names = {parameter: name for name, parameter in self.trained().items()}
        for label, optimizer in self.optimizers.items():
            moments = {}
            for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
                if saved := under(f"{label}/{names[parameter]}", state):
                    moments[index] = {key: _laid_out_like(parameter, a) for key, a in saved.items()}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def close(self) -> None:
        self.release_graphs()
        self.engine.close()

    def _has_losses(self, optimizer: str) -> bool:
        """A critic that the first optimiser does not move gets them at the steps of its own."""
        if optimizer == "optimizer":
            return bool(self.additions.losses)
        if not self.additions.asks_for("values", "network", "parameters"):
            return False
        first, its = (
            self.optimizers[n].param_groups[0]["params"] for n in ("optimizer", optimizer)
        )
        return self.network.value.weight in set(its) - set(first)

    def _capture(
        self, objective: Objective, optimizer: Optimizer, has_parts: bool
    ) -> CapturedStep | None:
        """A graph would silently freeze any of Python's numbers, so unknown code is left out."""
        if getattr(objective, "__self__", None) is not self:
            raise TypeError("an objective must be a method of its agent")
        is_known = is_safe_to_capture(self.network)
        obstacles = {
            "its parts or your losses draw their own samples": has_parts,
            "its agent does not set is_capturable": not vars(type(self)).get("is_capturable"),
            "a layer of its network does not set is_capturable": not is_known,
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
            return self.values(observations)
        memory = tensor(batch[memory_name] if network.memory_size else blank)
        skills = tensor(batch["skills"][steps] if network.skills else blank)

        def value(indices: Tensor, features: Tensor) -> Tensor:
            return network.heads(network.step(features, memory[indices], skills[indices])[0])[1]

        return self.engine.evaluate(observations, value)


def averaged(history: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for metrics in history for name in metrics)
    return {name: torch.stack([m[name] for m in history if name in m]).mean() for name in names}


def _laid_out_like(parameter: Tensor, array: np.ndarray) -> Tensor:
    """Fused optimisers assume that a moment has its parameter's memory layout."""
    tensor = torch.tensor(array)
    return torch.empty_like(parameter).copy_(tensor) if array.ndim else tensor
