"""Evolution strategies (Salimans et al., 2017).

Each shard plays the published weights plus noise of its own; its neighbour takes the same noise
with the other sign. The learner gets seeds and rewards, and makes the noise again from the seeds.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.es.spec import ESSpec
from levelfleet.core.formats.tensors import Arrays
from levelfleet.policies.policy import Policy


def evolved(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in network.named_parameters() if each.requires_grad}


def noise(network: nn.Module, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    return {n: rng.standard_normal(p.shape, np.float32) for n, p in evolved(network).items()}


def fitness(rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Each env's mean return over its whole episodes or, if it has none, its return so far."""
    episodes = ended.sum(axis=1)
    is_whole = (ended[:, ::-1].cumsum(axis=1)[:, ::-1] > 0) | (episodes == 0)[:, None]
    return (rewards * is_whole).sum(axis=1) / episodes.clip(min=1)


def centred_ranks(scores: np.ndarray) -> np.ndarray:
    """From -0.5 to 0.5. Equal scores share a rank, so they pull nowhere."""
    return np.sign(scores[:, None] - scores).sum(axis=1) / (2 * (len(scores) - 1))


def perturb(
    spec: ESSpec, shard: int, rng: Callable[[int], np.random.Generator], policy: Policy
) -> dict[str, int]:
    """Moves the policy to where this shard's member is, and returns what its unroll records."""
    pair, is_mirror = divmod(shard, 2)
    seed = int(rng(pair).integers(2**62))
    size, offsets = -spec.sigma if is_mirror else spec.sigma, noise(policy, seed).values()
    for parameter, offset in zip(evolved(policy).values(), offsets, strict=True):
        parameter.detach().add_(torch.from_numpy(size * offset).to(parameter.device))
    return {"seeds": seed}


class EvolutionStrategies(Agent[ESSpec]):
    def make_optimizers(self) -> dict[str, Optimizer]:
        parameters, decay = self.trained().values(), self.spec.weight_decay
        return {"optimizer": torch.optim.AdamW(parameters, weight_decay=decay)}

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, slots = self.spec, self.spec.episodes
        scores = fitness(self.rewards(batch), batch["first"][:, 1:]).reshape(-1, slots).mean(axis=1)
        ranks, seeds = centred_ranks(scores), batch["seeds"][:: 2 * slots, 0]
        pulls = (ranks[::2] - ranks[1::2]) / (len(scores) * spec.sigma)
        gradients = {n: np.zeros(p.shape, np.float32) for n, p in evolved(self.network).items()}
        for seed, pull in zip(seeds[pulls != 0].tolist(), pulls[pulls != 0].tolist(), strict=True):
            for name, offsets in noise(self.network, seed).items():
                gradients[name] -= pull * offsets
        for name, parameter in evolved(self.network).items():
            parameter.grad = self.engine.tensor(gradients[name])
        optimizer = self.optimizers["optimizer"]
        optimizer.param_groups[0]["lr"] = spec.learning_rate.at(progress)
        optimizer.step()
        return {"fitness": scores.mean(), "best_fitness": scores.max()}
