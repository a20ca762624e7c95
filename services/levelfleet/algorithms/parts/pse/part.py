"""Policy similarity embeddings (Agarwal et al., 2021).

States of two levels are drawn together where the experts go on to act alike from them.
"""

from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.demonstrations import Demonstrations
from levelfleet.algorithms.parts.pse.level_pairs import level_pairs
from levelfleet.algorithms.parts.pse.spec import PSESpec


def policy_distances(ours: np.ndarray, theirs: np.ndarray, gamma: float) -> np.ndarray:
    """d[i, j] = (the actions differ) + gamma * d[i + 1, j + 1], for two episodes in order of time.

    An episode stays on its last step once it has ended.
    """
    distances = (ours[:, None] != theirs[None, :]).astype(np.float64)
    last = distances[-1]
    last[-1] /= 1 - gamma
    for j in reversed(range(len(theirs) - 1)):
        last[j] += gamma * last[j + 1]
    following = np.minimum(np.arange(len(theirs)) + 1, len(theirs) - 1)
    for i in reversed(range(len(ours) - 1)):
        distances[i] += gamma * distances[i + 1, following]
    return distances


def contrastive_loss(
    ours: Tensor, theirs: Tensor, distances: Tensor, beta: float, temperature: float
) -> Tensor:
    """Each of our states should be nearest to the one of theirs that is nearest by the metric."""
    unit = torch.nn.functional.normalize
    similarities = unit(ours, dim=1) @ unit(theirs, dim=1).T / temperature
    nearest, log_alike = distances.argmin(dim=1, keepdim=True), -distances / beta
    log_weights = (1e-9 - log_alike.expm1()).log().scatter(1, nearest, log_alike.gather(1, nearest))
    return torch.nn.functional.cross_entropy(similarities + log_weights, nearest[:, 0])


class PSE(Part[PSESpec]):
    def build(self) -> None:
        self.draw_pair = level_pairs(self.spec, self.setup)

    def begin_update(self, batch: Batch, progress: float, rng: np.random.Generator) -> None:
        super().begin_update(batch, progress, rng)
        pairs, network = [], self.engine.network
        mask_size = network.spaces.actions if network.spaces.mask else 0
        for _ in range(self.spec.pairs):
            ours, theirs = pair = self.draw_pair(rng)
            distances = policy_distances(ours.choices, theirs.choices, self.spec.gamma)
            pairs.append((Demonstrations(pair, network.frame_stack, mask_size), distances))
        self._pairs = cycle(pairs)

    def terms(self, rng: np.random.Generator) -> list[Term]:
        spec, (shown, every_distance) = self.spec, next(self._pairs)
        # Steps are picked only after the metric is known, and its rows and columns go with them.
        rows, columns = (rng.permutation(len(span))[: spec.anchors] for span in shown.spans)
        distances = self.engine.tensor(every_distance[np.ix_(rows, columns)].astype(np.float32))
        steps = np.concatenate([shown.spans[0][rows], shown.spans[1][columns]])

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            ours, theirs = features[0].split([len(rows), len(columns)])
            value = contrastive_loss(ours, theirs, distances, spec.beta, spec.temperature)
            value = value + contrastive_loss(theirs, ours, distances.T, spec.beta, spec.temperature)
            return self.weight * value / 2, {"pse_loss": value / 2}

        # One row, so that it is never cut apart.
        return [Term(steps[None], loss, shown, self.engine.network.embed)]
