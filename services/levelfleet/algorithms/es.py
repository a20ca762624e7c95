"""Evolution strategies (Salimans et al., 2017).

Each shard plays the published weights plus noise of its own; its neighbour takes the same noise
with the other sign. The learner gets seeds and rewards, and makes the noise again from the seeds.
"""

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.behaviour import Behaviour
from levelfleet.algorithms.engine import Metrics
from levelfleet.envs.base import Arrays
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.spec.agents import ESSpec


def noise(network: ActorCritic, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    return {n: rng.standard_normal(p.shape, np.float32) for n, p in network.named_parameters()}


def fitness(rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Each env's mean return over its whole episodes or, if it has none, its return so far."""
    episodes = ended.sum(axis=1)
    is_whole = (ended[:, ::-1].cumsum(axis=1)[:, ::-1] > 0) | (episodes == 0)[:, None]
    return (rewards * is_whole).sum(axis=1) / episodes.clip(min=1)


def centred_ranks(scores: np.ndarray) -> np.ndarray:
    """From -0.5 to 0.5. Equal scores share a rank, so they pull nowhere."""
    return np.sign(scores[:, None] - scores).sum(axis=1) / (2 * (len(scores) - 1))


class Member(Behaviour):
    varies_weights = True

    def vary(self, network: ActorCritic, published: Arrays) -> Arrays:
        spec, (pair, is_mirror) = self.task.spec.algorithm, divmod(self.shard, 2)
        assert isinstance(spec, ESSpec)
        self._seed = int(self.task.rng("agent", self.course.round, pair).integers(2**62))
        size, offsets = -spec.sigma if is_mirror else spec.sigma, noise(network, self._seed)
        return published | {name: published[name] + size * offsets[name] for name in offsets}

    def act(
        self, network: ActorCritic, features: Tensor, first: np.ndarray, rng: np.random.Generator
    ) -> Arrays:
        actions = network.distribution.mode(network.heads(features)[0].numpy())
        actions = actions if network.spaces.bounds else actions.astype(np.int32)
        unused = dict.fromkeys(("log_probs", "values"), np.zeros(len(first), np.float32))
        return {"actions": actions, "seeds": np.full(len(first), self._seed)} | unused


class EvolutionStrategies(Agent[ESSpec]):
    behaviour = Member

    def make_optimizers(self) -> dict[str, Optimizer]:
        parameters, decay = self.trained().values(), self.spec.weight_decay
        return {"optimizer": torch.optim.AdamW(parameters, weight_decay=decay)}

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        spec, slots = self.spec, self.spec.episodes
        scores = fitness(self.rewards(batch), batch["first"][:, 1:]).reshape(-1, slots).mean(axis=1)
        ranks, seeds = centred_ranks(scores), batch["seeds"][:: 2 * slots, 0]
        pulls = (ranks[::2] - ranks[1::2]) / (len(scores) * spec.sigma)
        gradients = {n: np.zeros(p.shape, np.float32) for n, p in self.network.named_parameters()}
        for seed, pull in zip(seeds[pulls != 0].tolist(), pulls[pulls != 0].tolist(), strict=True):
            for name, offsets in noise(self.network, seed).items():
                gradients[name] -= pull * offsets
        for name, parameter in self.network.named_parameters():
            parameter.grad = self.engine.tensor(gradients[name])
        optimizer = self.optimizers["optimizer"]
        optimizer.param_groups[0]["lr"] = spec.learning_rate.at(progress)
        optimizer.step()
        found = {"fitness": scores.mean(), "best_fitness": scores.max()}
        return {n: torch.tensor(float(v), device=self.engine.device) for n, v in found.items()}
