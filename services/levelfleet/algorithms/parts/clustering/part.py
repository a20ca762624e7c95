"""Clusters of clips, as in cross-trajectory representation learning (Mazoure et al., 2022)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.clustering.spec import ClusteringSpec

_WIDTH = 128


@torch.no_grad()
def sinkhorn(scores: Tensor, iterations: int) -> Tensor:
    """Codes from [clips, prototypes] scores. Each sums to 1, and prototypes get equal mass."""
    for _ in range(iterations):
        scores = scores.log_softmax(dim=0).log_softmax(dim=1)
    return scores.exp()


def prediction_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    return 2 - 2 * torch.cosine_similarity(predictions, targets.detach(), dim=-1)


class Clustering(Part[ClusteringSpec]):
    def build(self) -> None:
        spec, hidden = self.spec, self.engine.network.spec.hidden
        if spec.mixing == "actions":
            self.mix: nn.Module = nn.Linear(self.engine.network.spaces.actions, 2 * hidden)
        else:
            self.mix = nn.Conv1d(hidden, hidden, 3, padding=1)
        self.project, self.predict = _head(spec.window * hidden), _head(_WIDTH)
        self.prototypes = nn.Parameter(torch.randn(spec.prototypes, _WIDTH))

    def terms(self, rng: np.random.Generator) -> list[Term]:
        spec, weight = self.spec, self.weight
        starts = rng.permutation(self.batch.clip_starts(spec.window))[: spec.clips]
        if len(starts) < 2:
            return []
        steps = starts[:, :1], starts[:, 1:] + np.arange(spec.window)
        actions = self.engine.tensor(self.batch["actions"][steps])

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            metrics = self.losses(self.embed(features.view(*steps[1].shape, -1), actions))
            return weight * torch.stack(list(metrics.values())).sum(), metrics

        # One row, so that it is never cut apart.
        observations = self.batch.observations[steps].reshape(1, -1)
        return [Term(observations, loss, encode=self.engine.network.embed)]

    def embed(self, features: Tensor, actions: Tensor) -> Tensor:
        """From [clips, window, width] to a unit vector for each clip."""
        if self.spec.mixing == "convolution":
            mixed = self.mix(features.transpose(1, 2)).relu()
        elif self.spec.window > 1:
            vectors = self.engine.network.distribution.as_vectors(actions)
            gain, shift = self.mix(vectors).chunk(2, dim=2)
            mixed = (1 + gain) * features + shift
        else:  # with its one action, a clip could be clustered by that alone
            mixed = features
        return normalize(self.project(mixed.flatten(1)), dim=1)

    def losses(self, clips: Tensor) -> Metrics:
        spec, prototypes = self.spec, normalize(self.prototypes, dim=1)
        scores = clips @ prototypes.T / spec.temperature
        codes = sinkhorn(scores, spec.iterations)
        found = {"cluster_loss": nn.functional.cross_entropy(scores, codes)}
        if spec.predict == "nothing":
            return found
        if spec.predict == "nearest":
            likeness = (clips @ clips.T).detach().fill_diagonal_(-2)
            partners = likeness.topk(min(spec.neighbours, len(clips) - 1)).indices
        else:  # the clips that fit best the prototypes nearest to this one's
            likeness = (prototypes @ prototypes.T).detach().fill_diagonal_(-2)
            near = likeness.topk(min(spec.neighbours, len(prototypes) - 1)).indices
            partners = scores.argmax(dim=0)[near[codes.argmax(dim=1)]]
        errors = prediction_loss(self.predict(clips)[:, None], clips[partners])
        return found | {"prediction_loss": errors.mean()}


def _head(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 2 * _WIDTH), nn.ReLU(), nn.Linear(2 * _WIDTH, _WIDTH))
