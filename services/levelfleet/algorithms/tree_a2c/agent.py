"""Advantage actor-critic by gradient boosting: an update adds trees, and changes none."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.base import BaseAgent, Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.losses import explained_variance
from levelfleet.algorithms.returns import gae
from levelfleet.algorithms.tree_a2c.fitting import Booster
from levelfleet.algorithms.tree_a2c.policy import ForestPolicy
from levelfleet.algorithms.tree_a2c.spec import TreeA2CSpec
from levelfleet.core.formats.tensors import Arrays

_FIRST_STEP, _FACTOR, _KL_MARGIN = 0.1, 1.25, 1.5
_NO_KL = 1e-12
_ROWS_AT_ONCE = 16


def search_step(kl_at: Callable[[float], float], start: float, limit: float, cap: float) -> float:
    """The longest step within the limit, or 0 if even one of `cap` would not move the policy.

    Both loops end: the first at the cap, and the second as the KL falls to 0 with the step.
    """
    if kl_at(cap) < _NO_KL:
        return 0.0
    step = min(start, cap)
    while step < cap and kl_at(step) <= limit:
        step = min(step * _FACTOR, cap)
    while kl_at(step) > limit:
        step /= _FACTOR
    return step


class TreeA2C(BaseAgent[TreeA2CSpec]):
    policy: ForestPolicy
    step_size = _FIRST_STEP
    """Where the next search begins."""

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        advantages, errors = (each.flatten() for each in self.advantages_and_errors(batch))
        inputs, logits = self._inputs_and_logits(batch)
        booster = Booster(self.spec, inputs, rng, self.setup.check_stop)
        actions = torch.from_numpy(batch["actions"]).flatten(0, 1).long()
        metrics = self._grow_actor(booster, logits, actions, advantages)
        if errors.any():
            self.policy.critic.extend(booster.fit(errors[:, None].numpy())[0])
        values = torch.from_numpy(batch["values"]).flatten()
        return metrics | {
            "value": float(values.mean()),
            "value_loss": float(0.5 * errors.square().mean()),
            "explained_variance": float(explained_variance(values, values + errors)),
            "trees": self.policy.actor.size,
        }

    def advantages_and_errors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """[envs, steps] of GAE, and of how far each value falls short of its target."""
        spec, cut = self.spec, batch["truncated"]
        rewards = self.rewards(batch).astype(np.float64)
        if spec.bootstrap_time_limits and cut.any():
            beyond = self._values(batch, batch.final_observations)
            rewards[cut] += spec.gamma * beyond * ~batch["life_lost"][cut]
        last = self._values(batch, batch.observations[:, -1])
        values = torch.from_numpy(np.column_stack([batch["values"], last])).double()
        discounts = torch.from_numpy(spec.gamma * batch.continues)
        steps = torch.from_numpy(rewards), discounts, values[:, :-1], values[:, 1:]
        return gae(*steps, spec.gae_lambda), gae(*steps, 1.0)

    def _grow_actor(
        self, booster: Booster, logits: Tensor, actions: Tensor, advantages: Tensor
    ) -> dict[str, float]:
        spec, distribution = self.spec, self.policy.distribution
        with torch.enable_grad():
            log_probs, entropy = distribution.log_prob_and_entropy(logits.requires_grad_(), actions)
            (gradient,) = torch.autograd.grad(log_probs, logits, advantages)
        metrics = {"entropy": entropy.mean().item(), "approx_kl": 0.0, "step_size": 0.0}
        if not gradient.any():
            return metrics
        trees, fitted = booster.fit(gradient.numpy())
        logits, direction = logits.detach(), torch.from_numpy(fitted)

        def kl_at(step: float) -> float:
            return distribution.kl(logits, logits + step * direction).mean().item()

        if step := search_step(kl_at, self.step_size, _KL_MARGIN * spec.target_kl, spec.max_step):
            self.policy.actor.extend(trees | {"leaves": step * trees["leaves"]})
            self.step_size = step
        return metrics | {"approx_kl": kl_at(step), "step_size": step}

    def _inputs_and_logits(self, batch: Batch) -> tuple[np.ndarray, Tensor]:
        """Of each step. A repeated observation goes through the forest once."""
        policy, inputs, logits = self.policy, [], []
        seen, places = np.unique(batch.observations[:, :-1].ravel(), return_inverse=True)
        for stacks in self._stacks(batch, seen):
            inputs.append(pooled := policy.inputs(stacks))
            logits.append(policy.masked(policy.actor(pooled), stacks))
        joined = np.concatenate(inputs)
        inputs.clear()
        return joined[places], torch.cat(logits)[places].double()

    def _values(self, batch: Batch, observations: np.ndarray) -> np.ndarray:
        inputs = map(self.policy.inputs, self._stacks(batch, observations))
        return np.concatenate([self.policy.critic(each)[:, 0] for each in inputs])

    def _stacks(self, batch: Batch, observations: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(observations), _ROWS_AT_ONCE):
            self.setup.check_stop()
            yield torch.from_numpy(batch.stacks_of(observations[start : start + _ROWS_AT_ONCE]))

    def state(self) -> Arrays:
        return super().state() | {"step_size": np.array(self.step_size)}

    def load_state(self, state: Arrays) -> None:
        super().load_state(state)
        self.step_size = float(state["step_size"])
