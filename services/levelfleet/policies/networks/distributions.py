"""How a policy head's outputs stand for a distribution over actions."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.core.spaces import Bounds
from levelfleet.policies.networks.scaling import action_scaling

ILLEGAL = -1e9
"""The logit of an illegal action. Minus infinity would make entropies and gradients NaN."""


def is_legal(logits: Tensor) -> Tensor:
    return logits > ILLEGAL / 10


class Categorical:
    """The outputs are logits."""

    def __init__(self, actions: int) -> None:
        self._actions = actions

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=shape)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """By the Gumbel-max trick. With a noise of zero, it is the likeliest action."""
        return (outputs + noise).argmax(dim=-1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return -nn.functional.cross_entropy(outputs, actions, reduction="none")

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = outputs.log_softmax(dim=-1)
        taken = log_probs.gather(-1, actions.long().unsqueeze(-1)).squeeze(-1)
        return taken, -(log_probs.exp() * log_probs).sum(dim=-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        old, new = old.log_softmax(dim=-1), new.log_softmax(dim=-1)
        return (old.exp() * (old - new)).sum(dim=-1)

    def as_vectors(self, actions: Tensor) -> Tensor:
        return (actions[..., None] == torch.arange(self._actions, device=actions.device)).float()

    def mixed(self, outputs: Tensor, epsilon: Tensor) -> Tensor:
        """The logits of playing any legal action at random with the chance `epsilon`, [n, 1]."""
        legal = is_legal(outputs)
        at_random = epsilon / legal.sum(dim=-1, keepdim=True)
        return ((1 - epsilon) * outputs.softmax(dim=-1) + at_random).log().where(legal, ILLEGAL)


class MultiCategorical(nn.Module):
    """Independent choices. The outputs are the logits of each, end to end."""

    places: Tensor
    owners: Tensor
    numbers: Tensor

    def __init__(self, choices: tuple[int, ...]) -> None:
        super().__init__()
        self._shape, self._each = (len(choices), max(choices)), Categorical(max(choices))
        is_real = torch.arange(max(choices)) < torch.tensor(choices)[:, None]
        places = torch.full(self._shape, sum(choices))
        places[is_real] = torch.arange(sum(choices))
        owners, numbers = is_real.nonzero().T
        for name, value in {"places": places.ravel(), "owners": owners, "numbers": numbers}.items():
            self.register_buffer(name, value.contiguous(), persistent=False)

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self._each.draw_noise(rng, shape)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return self._apart(outputs + noise).argmax(dim=-1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return self.log_prob_and_entropy(outputs, actions)[0]

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, entropies = self._each.log_prob_and_entropy(self._apart(outputs), actions)
        return log_probs.sum(dim=-1), entropies.sum(dim=-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return self._each.kl(self._apart(old), self._apart(new)).sum(dim=-1)

    def as_vectors(self, actions: Tensor) -> Tensor:
        return (actions.index_select(-1, self.owners) == self.numbers).float()

    def mixed(self, outputs: Tensor, epsilon: Tensor) -> Tensor:
        """Each choice strays by itself, so that they stay independent."""
        mixed = self._each.mixed(self._apart(outputs), epsilon[..., None]).flatten(-2)
        return mixed.index_select(-1, self.owners * self._shape[1] + self.numbers)

    def _apart(self, outputs: Tensor) -> Tensor:
        """[..., choices, the most values], filled up with illegal ones."""
        padded = nn.functional.pad(outputs, (0, 1), value=ILLEGAL)
        return padded.index_select(-1, self.places).unflatten(-1, self._shape)


class Gaussian:
    """The outputs are the means, and then the logarithms of the deviations."""

    def __init__(self, head: "GaussianHead | None" = None) -> None:
        self._head = head

    def draw_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        means, log_deviations = outputs.chunk(2, dim=-1)
        return means + log_deviations.exp() * noise

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return self.log_prob_and_entropy(outputs, actions)[0]

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        means, log_deviations = outputs.chunk(2, dim=-1)
        log_widths = (log_deviations + 0.5 * math.log(2 * math.pi)).sum(dim=-1)
        distances = ((actions - means) / log_deviations.exp()).square().sum(dim=-1)
        return -0.5 * distances - log_widths, log_widths + 0.5 * means.shape[-1]

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_means, old_logs), (means, logs) = old.chunk(2, dim=-1), new.chunk(2, dim=-1)
        spread = (2 * old_logs).exp() + (old_means - means).square()
        return (logs - old_logs + 0.5 * (spread / (2 * logs).exp() - 1)).sum(dim=-1)

    def as_vectors(self, actions: Tensor) -> Tensor:
        return (actions - self._head.middle) / self._head.reach if self._head else actions


class GaussianHead(nn.Linear):
    """It learns as if the bounds were ±1. Its deviations are the same in every state."""

    middle: Tensor
    reach: Tensor

    def __init__(self, features: int, actions: int, bounds: Bounds | None = None) -> None:
        super().__init__(features, actions)
        self.log_deviations = nn.Parameter(torch.zeros(actions))
        middle, reach = action_scaling(bounds or ((-1.0,), (1.0,)))
        self.register_buffer("middle", middle, persistent=False)
        self.register_buffer("reach", reach, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        means = self.middle + self.reach * super().forward(features)
        log_deviations = self.log_deviations + self.reach.log()
        return torch.cat([means, log_deviations.expand_as(means)], dim=-1)
