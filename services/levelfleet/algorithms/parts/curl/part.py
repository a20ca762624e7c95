"""Contrastive unsupervised representations (Srinivas et al., 2020)."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.algorithms.batch import HeldFrames
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.parts.augmentations import augmented, zoom
from levelfleet.algorithms.parts.base import Part
from levelfleet.spec.parts import CURLSpec


class CURL(Part):
    """Keys come from a copy of the encoder that follows it slowly."""

    lag: Tensor

    def __init__(self, spec: CURLSpec, engine: Engine) -> None:
        super().__init__(engine)
        self._spec, hidden = spec, engine.network.spec.hidden
        self.keys = deepcopy(engine.network.encoder).requires_grad_(False)
        self.bilinear = nn.Parameter(torch.eye(hidden) / hidden**0.5)
        # The encoder's own weights may be loaded only after this, so the first step copies them.
        self.register_buffer("lag", torch.zeros(()))

    def terms(self, rng: np.random.Generator) -> list[Term]:
        network, weight = self.engine.network, self._spec.weight.at(self.progress)
        for key, query in zip(self.keys.parameters(), network.encoder.parameters(), strict=True):
            key.lerp_(query.detach(), 1 - self.lag)
        self.lag.fill_(self._spec.momentum)
        # Equal frames could not be told apart, so each is drawn once.
        observations = rng.permutation(self.batch.distinct)[: self._spec.batch]
        stacks, numbers = self.batch.stacks_of(observations), np.arange(len(observations))
        ours, theirs = (
            HeldFrames.of_stacks(augmented(stacks, network.picture, zoom, rng)) for _ in range(2)
        )
        keys = self.engine.evaluate(numbers, lambda _, f: f, theirs, self._encode_keys)
        labels = self.engine.tensor(numbers)

        def loss(members: Tensor, queries: Tensor) -> tuple[Tensor, Metrics]:
            logits = queries @ self.bilinear @ keys.T
            share = nn.functional.cross_entropy(logits, labels[members], reduction="sum") / len(
                keys
            )
            accuracy = (logits.argmax(dim=1) == labels[members]).sum() / len(keys)
            return weight * share, {"curl_loss": share, "curl_accuracy": accuracy}

        return [Term(numbers, loss, ours, network.embed)]

    def _encode_keys(self, stacks: Tensor) -> Tensor:
        return self.keys(self.engine.network.prepare(stacks))
