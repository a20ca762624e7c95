"""Trust region policy optimisation (Schulman et al., 2015)."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from levelfleet.algorithms import losses
from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.engine.optimizers import adam
from levelfleet.algorithms.samples import Columns, SampleLoss, Samples
from levelfleet.algorithms.trpo.spec import TRPOSpec
from levelfleet.policies.devices import without_tf32

_PROBE_LENGTH = 1e-2
_BACKTRACKS, _SHRINKAGE = 12, 0.6


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Approaches the x for which `product(x)` is the target."""
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(steps):
        error = residual.dot(residual)
        if error < 1e-12 or (curvature := direction.dot(image := product(direction))) <= 0:
            break
        solution = solution + error / curvature * direction
        residual = residual - error / curvature * image
        direction = residual + residual.dot(residual) / error * direction
    return solution


class TRPO(Agent[TRPOSpec]):
    def make_optimizers(self) -> dict[str, Optimizer]:
        self._policy, critic = self.network.policy_and_value_parameters()
        return {
            "optimizer": adam([*critic, *(p for p in self.layers.parameters() if p.requires_grad)])
        }

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, samples = self.spec, self.samples(batch, self.spec.gae_lambda)
        advantages = losses.standardise(samples["advantages"])
        with without_tf32():  # it would round the probe away
            samples = samples.adding(advantages=advantages, outputs=samples.policy_outputs())
            metrics = self._improve_policy(samples, progress, rng)
        if self.engine.habits.needs_whole_minibatch:  # one pass, to move the running statistics
            surrogate = samples.term(partial(self._surrogate, progress), "policy")
            self.engine.backward([surrogate], rng, self._policy)
        history = [
            self.descend([minibatch.term(self._value_loss, "value")], progress, rng)
            for minibatch in samples.minibatches(spec.minibatches, rng, spec.epochs)
        ]
        fit = losses.explained_variance(samples["values"], samples["targets"])
        return metrics | averaged(history) | {"explained_variance": fit}

    def fisher_product(self, samples: Samples, rng: np.random.Generator, vector: Tensor) -> Tensor:
        """The KL's gradient changes along the vector by this much. Unlike a second backward pass,
        a central difference works with any layer."""
        start, scale = self._weights(), _PROBE_LENGTH / vector.norm()
        gradients = []
        for sign in (1, -1):
            self._set_weights(start + sign * scale * vector)
            gradients.append(self._gradient(samples, lambda *given: (self._kl(*given), {}), rng)[0])
        self._set_weights(start)
        return (gradients[0] - gradients[1]) / (2 * scale) + self.spec.damping * vector

    def _improve_policy(
        self, samples: Samples, progress: float, rng: np.random.Generator
    ) -> Metrics:
        spec, start, loss = self.spec, self._weights(), partial(self._surrogate, progress)
        own = self.own_terms([], samples)  # they join the surrogate, within the trust region
        gradient, metrics = self._gradient(samples, loss, rng, own)
        self.additions.check_gradient(gradient.norm(), metrics)
        count = len(samples.observations)
        some = samples.take(rng.permutation(count)[: math.ceil(spec.curvature_share * count)])
        product = partial(self.fisher_product, some, rng)
        direction = conjugate_gradient(product, -gradient, spec.iterations)
        # Here F x = -g, so x . -g is twice the KL that the step x would cost.
        step = direction * (2 * spec.max_kl / direction.dot(-gradient).clamp(min=1e-12)).sqrt()

        def measure(old: Columns, features: Tensor) -> Tensor:
            return torch.stack([loss(old, features)[0], self._kl(old, features)], dim=-1)

        before = metrics.pop("objective") + sum(map(self.additions.value_of, own))
        for share in (_SHRINKAGE**tries for tries in range(_BACKTRACKS)):
            self._set_weights(start + share * step)
            after, kl = samples.evaluate(measure, "policy").view(-1, 2).mean(dim=0)
            after = after + sum(map(self.additions.value_of, own))
            if after < before and kl <= spec.max_kl:
                return metrics | {"approx_kl": kl, "step_share": kl.new_tensor(share)}
        self._set_weights(start)
        return metrics | dict.fromkeys(("approx_kl", "step_share"), start.new_zeros(()))

    def _surrogate(self, progress: float, old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
        outputs = self.network.heads(features)[0]
        log_probs, entropy = self.network.distribution.log_prob_and_entropy(outputs, old["actions"])
        policy_loss = -(log_probs - old["log_probs"]).exp() * old["advantages"]
        total = policy_loss - self.spec.entropy.at(progress) * entropy
        return total, {"objective": total, "policy_loss": policy_loss, "entropy": entropy}

    def _kl(self, old: Columns, features: Tensor) -> Tensor:
        return self.network.distribution.kl(old["outputs"], self.network.heads(features)[0])

    def _value_loss(self, old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
        value_loss = 0.5 * (self.network.heads(features)[1] - old["targets"]).square()
        return value_loss, {"value_loss": value_loss}

    def _gradient(
        self, samples: Samples, loss: SampleLoss, rng: np.random.Generator, own: Sequence[Term] = ()
    ) -> tuple[Tensor, Metrics]:
        """In eval mode, since the trust region is that of the policy as it acts."""
        terms = [samples.term(loss, "policy"), *own]
        metrics = self.engine.backward(terms, rng, self._policy, training=False)
        return torch.cat([p.grad.flatten() for p in self._policy if p.grad is not None]), metrics

    def _weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self._policy])

    def _set_weights(self, weights: Tensor) -> None:
        parts = weights.split([parameter.numel() for parameter in self._policy])
        for parameter, values in zip(self._policy, parts, strict=True):
            parameter.detach().copy_(values.view(parameter.shape))
