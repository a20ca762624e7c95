"""All the losses and bonuses that a job's own code adds to its agent."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from levelfleet.algorithms.additions.calls import Call, made
from levelfleet.algorithms.additions.requests import Heads, Requests, sizes, to_encode
from levelfleet.algorithms.base import Setup
from levelfleet.algorithms.batch import Batch, HeldFrames
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.samples import Columns, Samples
from levelfleet.algorithms.steps import Rollouts, Steps
from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.policies.networks.seeding import seeded_globals
from levelfleet.spec.own_parts import ESTIMATES

_STREAM = 2**16
"""Among the random streams of parts. Drawing from the agent's would change its minibatches."""


class Additions:
    def __init__(self, engine: Engine, setup: Setup, heads: Heads) -> None:
        self._engine, self._setup, self._heads = engine, setup, heads
        self.losses: list[Call] = []
        self.bonuses: list[Call] = []
        self.layers: dict[str, nn.Module] = {}
        self._progress, self._rng = 0.0, setup.rng("parts", 0, _STREAM + 1)
        for _, name, spec in setup.job.algorithm.own_parts:
            with seeded_globals(self._seed()):
                if spec.is_part:
                    own = load(name)(spec, engine, setup, **deepcopy(spec.options))
                else:
                    own = made(name, spec.options, sizes(engine.network))
            calls = []
            if (asks := spec.asks("bonuses")) is not None:
                self.bonuses += (calls := [Call(name, own, asks, spec.weight)])
            if (asks := spec.asks("losses")) is not None:
                label, function = (f"{name}/loss", own.loss) if calls else (name, own)
                calls.append(Call(label, function, asks, spec.weight))
                self.losses.append(calls[-1])
            if isinstance(own, nn.Module):
                self.layers[name.replace(".", "_")] = own.to(engine.device)
                self._materialise(name, own, calls)
        self.parts = [each for each in self.layers.values() if isinstance(each, Part)]

    def asks_for(self, *requests: str) -> bool:
        """Whether a loss asks for any of them."""
        return not _asked(self.losses).isdisjoint(requests)

    def begin_update(
        self, batch: Batch, context: Callable[[Batch], Columns], updates: int, progress: float
    ) -> None:
        self._progress, self._rng = progress, self._setup.rng("parts", updates, _STREAM)
        self._metrics: Metrics = {}
        self._has_joined = False
        if self.losses or self.bonuses:
            self.rollouts = Rollouts(self._engine, batch, context(batch))
            self._head_before = self._head()

    def steps_of(self, minibatch: Samples | None) -> Steps:
        """Where it does not say which steps it holds, as many are drawn from the batch."""
        if minibatch is None or "steps" not in minibatch.columns:
            return self.rollouts.draw(self._setup.job.algorithm.minibatch_size, self._rng)
        steps = self.rollouts.take(minibatch["steps"].cpu().numpy())
        names = zip(ESTIMATES, ("advantages", "targets"), strict=True)
        held = {ours: minibatch[n].ravel() for ours, n in names if n in minibatch.columns}
        return steps._replace(columns=steps.columns | held)

    def term(self, steps: Steps) -> Term:
        """The weighted sum of the losses. It draws the same numbers each time that it is run."""
        seed, self._has_joined = self._seed(), True

        def loss(indices: Tensor, encoded: Tensor) -> tuple[Tensor, Metrics]:
            requests = self._requests(steps, encoded, seed)
            metrics: Metrics = {}
            total = encoded.new_zeros((), requires_grad=True)
            for call in self.losses:
                with seeded_globals(seed):
                    value, its_metrics = call.loss(requests, steps.observations.size)
                metrics |= its_metrics
                if weight := call.weight.at(self._progress):
                    total = total + weight * value
            return total, metrics

        observations, encode = to_encode(self._engine, steps, _asked(self.losses))
        return Term(observations, loss, steps.source, encode, drops_out=False, is_whole=True)

    @torch.no_grad()
    def value_of(self, term: Term) -> Tensor:
        encoded = self._engine.evaluate(term.observations, source=term.source, encode=term.encode)
        with self._engine.network.in_mode(training=False):
            return term.loss(torch.arange(len(encoded)), encoded)[0]

    @torch.no_grad()
    def added_to(self, rewards: np.ndarray) -> np.ndarray:
        """The batch's [envs, steps] rewards with the weighted bonuses."""
        if not self.bonuses:
            return rewards
        steps, seed = self.rollouts.take(self.rollouts.numbers), self._seed()
        requests = self._evaluated(steps, self.bonuses, seed)
        for call in self.bonuses:
            with seeded_globals(seed), self._engine.network.in_mode(training=False):
                bonus, metrics = call.bonus(requests, rewards.size)
            self._metrics |= metrics
            weighted = call.weight.at(self._progress) * bonus.cpu().numpy()
            rewards = rewards + weighted.reshape(rewards.shape)
        return rewards

    def check_gradient(self, norm: Tensor, metrics: Metrics) -> None:
        """Of a step that the losses joined. With finite metrics, NaN arose on the way back."""
        others = (each for name, each in metrics.items() if name != "grad_norm")
        if self.losses and norm.isnan() and all(each.isfinite().all() for each in others):
            raise CodeError(
                f"the gradient of {_names(self.losses)} is NaN, though its value is finite; look "
                "for the square root of 0, or a torch.where with a branch that is not finite"
            )

    def finish_batch(self) -> Metrics:
        """The bonuses' metrics. An agent that goes its own way must not drop anything silently."""
        agent = self._setup.job.algorithm.name
        if self.bonuses and not self._metrics:
            problem = "it takes its rewards from neither self.rewards nor self.samples"
            raise CodeError(f"{agent} leaves out {_names(self.bonuses)}, as {problem}")
        if self.losses and not (self._has_joined or self._head().equal(self._head_before)):
            problem = "it steps with neither self.minimise nor self.descend"
            raise CodeError(f"{agent} leaves out {_names(self.losses)}, as {problem}")
        return self._metrics

    def _head(self) -> Tensor:
        return nn.utils.parameters_to_vector(self._engine.network.policy.parameters()).detach()

    def _seed(self) -> int:
        return int(self._rng.integers(2**32))

    def _requests(self, steps: Steps, encoded: Tensor, seed: int) -> Requests:
        rng = np.random.default_rng(seed)
        return Requests(self._engine, self._heads, steps, encoded, self._progress, rng)

    def _evaluated(self, steps: Steps, calls: Sequence[Call], seed: int) -> Requests:
        observations, encode = to_encode(self._engine, steps, _asked(calls))
        encoded = self._engine.evaluate(observations, source=steps.source, encode=encode)
        return self._requests(steps, encoded, seed)

    @torch.no_grad()
    def _materialise(self, name: str, module: nn.Module, calls: Sequence[Call]) -> None:
        """Lazy layers need their shapes before an optimiser or a checkpoint can hold them."""

        def lazy() -> list[str]:
            return [key for key, each in module.state_dict(keep_vars=True).items() if is_lazy(each)]

        if not lazy():
            return
        # What it counts or averages must not include the made-up steps.
        buffers = {n: each.clone() for n, each in module.named_buffers() if not is_lazy(each)}
        steps, seed = self._blank_steps(), self._seed()
        requests = self._evaluated(steps, calls, seed)
        module.eval()
        with seeded_globals(seed):
            for call in calls:
                call.function(**requests.answers(call.name, call.asks))
        module.train()
        for key, before in buffers.items():
            module.get_buffer(key).copy_(before)
        if left := lazy():
            raise CodeError(f"{name} did not run its lazy layer {left[0]}; give that its size")

    def _blank_steps(self) -> Steps:
        network, count = self._engine.network, self._setup.job.algorithm.minibatch_size
        spaces, zeros = network.spaces, torch.zeros(count, device=self._engine.device)
        stack = np.zeros((1, network.frame_stack, *spaces.packed_shape), spaces.frame_dtype)
        columns = dict.fromkeys(("rewards", "old_log_probs", "old_values", *ESTIMATES), zeros)
        columns |= dict.fromkeys(("levels", "envs"), zeros.long())
        columns |= dict.fromkeys(("dones", "terminated"), zeros.bool())
        actions = zeros.new_zeros(count, *spaces.action_row)
        columns["actions"] = actions if spaces.bounds else actions.long()
        numbers = np.zeros(count, np.int64)
        return Steps(numbers, numbers, columns, source=HeldFrames.of_stacks(stack))


def _asked(calls: Sequence[Call]) -> set[str]:
    return set(chain.from_iterable(call.asks for call in calls))


def _names(calls: Sequence[Call]) -> str:
    return " or ".join(call.name for call in calls)
