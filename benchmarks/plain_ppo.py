"""A plug-in with PPO's update as a single-file script has it, to hold the fast path against.

Every sample goes through the plain layers, in NCHW and float32, a whole minibatch at a time.
"""

import os
from typing import ClassVar

import numpy as np
import torch
from torch.distributions import Categorical

from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics
from levelfleet.algorithms.losses import explained_variance
from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.algorithms.samples import Samples
from levelfleet.spec.networks import NetworkSpec

ENTRY_POINTS = """
[levelfleet.agents]
plain_ppo = benchmarks.plain_ppo:PlainPPOSpec
[levelfleet.networks]
plain_nature = benchmarks.plain_ppo:PlainNatureSpec
"""


class PlainNatureSpec(NetworkSpec):
    """The Nature network's layers, which under this name get no kernels of their own."""

    implementation: ClassVar = "levelfleet.policies.networks.encoders:nature"

    hidden: int = 512


class PlainPPOSpec(PPOSpec):
    implementation: ClassVar = "benchmarks.plain_ppo:PlainPPO"


class PlainPPO(Agent[PlainPPOSpec]):
    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        self.network.to(memory_format=torch.contiguous_format)
        return {"optimizer": torch.optim.Adam(self.network.parameters(), eps=1e-5)}

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        spec, optimizer = self.spec, self.optimizers["optimizer"]
        optimizer.param_groups[0]["lr"] = spec.learning_rate.at(progress)
        samples, entropies = self.samples(batch, spec.gae_lambda), []
        for minibatch in samples.minibatches(spec.minibatches, rng, spec.epochs):
            loss, entropy = self.loss(batch, minibatch, progress)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), spec.max_grad_norm)
            optimizer.step()
            entropies.append(entropy.detach())
        torch.set_num_threads(1)
        fit = explained_variance(samples["values"], samples["targets"])
        return {"entropy": torch.stack(entropies).mean(), "explained_variance": fit}

    def loss(self, batch: Batch, old: Samples, progress: float) -> tuple[torch.Tensor, ...]:
        pixels = torch.from_numpy(batch.stacks_of(old.observations))[:, 0].permute(0, 3, 1, 2)
        logits, values = self.network.heads(self.network.encoder(pixels.contiguous() / 255))
        policy, clip = Categorical(logits=logits), self.spec.clip_range.at(progress)
        gains = (old["advantages"] - old["advantages"].mean()) / (old["advantages"].std() + 1e-8)
        ratios = (policy.log_prob(old["actions"]) - old["log_probs"]).exp()
        surrogate = torch.min(ratios * gains, ratios.clamp(1 - clip, 1 + clip) * gains).mean()
        near = old["values"] + (values - old["values"]).clamp(-clip, clip)
        errors = torch.max((values - old["targets"]) ** 2, (near - old["targets"]) ** 2).mean()
        entropy = policy.entropy().mean()
        bonus = self.spec.entropy.at(progress) * entropy
        return 0.5 * self.spec.value_coef * errors - surrogate - bonus, entropy
