"""An agent's acting step. It runs on actors, once for each shard."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from levelfleet.envs.base import Arrays
from levelfleet.levels.course import Course
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.distributions import sample_actions
from levelfleet.task import Task


class Behaviour:
    """Samples from the policy, or with chance `epsilon` from all actions alike.

    It keeps nothing from one rollout to the next, so a shard can go on elsewhere.
    """

    varies_weights: ClassVar[bool] = False

    def __init__(self, task: Task, shard: int) -> None:
        self.task, self.shard = task, shard

    def begin(self, course: Course) -> None:
        """Before each rollout."""
        epsilon = self.task.spec.algorithm.epsilon
        self.course, self.epsilon = course, epsilon.at(course.progress) if epsilon else 0.0

    def vary(self, network: ActorCritic, published: Arrays) -> Arrays:
        """The weights that this rollout is played with, if it `varies_weights`."""
        return published

    def act(
        self, network: ActorCritic, features: Tensor, first: np.ndarray, rng: np.random.Generator
    ) -> Arrays:
        """Returns `actions`, and what else the unroll records for each step."""
        outputs, values = network.heads(features)
        if network.spaces.bounds:
            actions = network.distribution.sample(outputs.numpy(), rng)
            taken = network.distribution.log_prob_and_entropy(outputs, torch.from_numpy(actions))[0]
            return {"actions": actions, "log_probs": taken.numpy(), "values": values.numpy()}
        log_probs = outputs.log_softmax(dim=1).numpy()
        if self.epsilon:
            at_random = self.epsilon / log_probs.shape[1]
            log_probs = np.log((1 - self.epsilon) * np.exp(log_probs) + at_random)
        actions = sample_actions(log_probs, rng)
        return {
            "actions": actions.astype(np.int32),
            "log_probs": log_probs[np.arange(len(actions)), actions],
            "values": values.numpy(),
        }
