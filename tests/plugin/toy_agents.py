"""A toy agent that has no network, and a toy part, written as another package would."""

import numpy as np
import torch
from torch import nn

from levelfleet.algorithms.base import BaseAgent
from levelfleet.algorithms.engine import Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.policies.policy import Decision, Policy


class TablePolicy(Policy):
    """Epsilon-greedy. Noise is a draw for each action, which breaks ties, and whether to stray."""

    def __init__(self, metadata):
        super().__init__(metadata)
        self.register_buffer("q", torch.zeros(*self.spaces.frame_shape, self.spaces.actions))

    def choose(self, features, memory, first, noise):
        q = self.q[features[:, -1].argmax(dim=1)]
        is_open = (q == q.amax(dim=1, keepdim=True)) | (noise[:, -1:] > 0)
        return Decision((is_open * (1 + noise[:, :-1])).argmax(dim=1), memory, q)

    def draw_noise(self, rng, shape, exploration):
        noise = rng.random((*shape, self.spaces.actions + 1), np.float32)
        noise[..., -1] = noise[..., -1] < exploration.epsilon
        return noise


class TabularQ(BaseAgent):
    def update(self, batch, progress, rng):
        q, errors = self.policy.q.numpy(), []
        states = batch.stacks_of(batch.observations)[:, :, -1].argmax(axis=2)
        actions, rewards = batch["actions"], self.rewards(batch)
        for env, time in rng.permutation(np.argwhere(~batch["truncated"])):
            ahead = self.spec.gamma * batch.continues[env, time] * q[states[env, time + 1]].max()
            entry = states[env, time], actions[env, time]
            errors.append(rewards[env, time] + ahead - q[entry])
            q[entry] += self.spec.step_size * errors[-1]
        return {"q_error": np.abs(errors).mean()}


class ActionGuess(Part):
    def build(self):
        network = self.engine.network
        self.head = nn.Linear(network.spec.hidden, network.spaces.actions)

    def terms(self, rng):
        actions = self.engine.tensor(self.batch["actions"].ravel()).long()
        cross_entropy = nn.CrossEntropyLoss(reduction="sum", label_smoothing=self.spec.smoothing)

        def loss(indices, features):
            share = cross_entropy(self.head(features), actions[indices]) / len(actions)
            return self.weight * share, {"action_guess_loss": share}

        observations = self.batch.observations[:, :-1].ravel()
        return [Term(observations, loss, encode=self.engine.network.embed)]
