"""Contrastive unsupervised representations (Srinivas et al., 2020)."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from levelfleet.algorithms.batch import HeldFrames
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts.augmentations import augmented, zoom
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.curl.spec import CURLSpec


class CURL(Part[CURLSpec]):
    """Keys come from a copy of the encoder that follows it slowly."""

    lag: Tensor

    def build(self) -> None:
        hidden = self.engine.network.spec.hidden
        self.keys = deepcopy(self.engine.network.encoder).requires_grad_(False)
        self.bilinear = nn.Parameter(torch.eye(hidden) / hidden**0.5)
        # The encoder's own weights may be loaded only after this, so the first step copies them.
        self.register_buffer("lag", torch.zeros(()))

    def terms(self, rng: np.random.Generator) -> list[Term]:
        network = self.engine.network
        for key, query in zip(self.keys.parameters(), network.encoder.parameters(), strict=True):
            key.lerp_(query.detach(), 1 - self.lag)
        for copy, buffer in zip(self.keys.buffers(), network.encoder.buffers(), strict=True):
            copy.copy_(buffer)  # keys are made in eval mode, by the running statistics
        self.lag.fill_(self.spec.momentum)
        # Equal frames could not be told apart, so each is drawn once.
        observations = rng.permutation(self.batch.distinct)[: self.spec.batch]
        stacks, numbers = self.batch.stacks_of(observations), np.arange(len(observations))
        ours, theirs = (
            HeldFrames.of_stacks(augmented(stacks, network.picture, zoom, rng)) for _ in range(2)
        )
        keys = self.engine.evaluate(numbers, source=theirs, encode=self._encode_keys)
        labels = self.engine.tensor(numbers)

        def loss(indices: Tensor, queries: Tensor) -> tuple[Tensor, Metrics]:
            logits = queries @ self.bilinear @ keys.T
            share = cross_entropy(logits, labels[indices], reduction="sum") / len(keys)
            accuracy = (logits.argmax(dim=1) == labels[indices]).sum() / len(keys)
            return self.weight * share, {"curl_loss": share, "curl_accuracy": accuracy}

        return [Term(numbers, loss, ours, network.embed)]

    def _encode_keys(self, stacks: Tensor) -> Tensor:
        return self.keys(self.engine.network.prepare(stacks))
