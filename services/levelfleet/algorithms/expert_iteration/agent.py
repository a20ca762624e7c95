"""DAgger (Ross et al., 2011) with search as its expert, as in Anthony et al., 2017.

The network is trained on views from the agent's true place. A locator learns to find that place
from the frame, which is all that the policy has.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, smooth_l1_loss

from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report, Setup
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.expert_iteration.lessons import Lessons
from levelfleet.algorithms.expert_iteration.minibatch import Minibatch
from levelfleet.algorithms.expert_iteration.spec import ExpertIterationSpec
from levelfleet.algorithms.expert_iteration.views import (
    VIEW_SPACES,
    Locator,
    MoveHead,
    Viewer,
    as_pixel,
    as_place,
    features_of,
)
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.unroll import Unroll
from levelfleet.policies.networks.actor_critic import ActorCritic, to_array

_LOCATED_SHARE = 0.25
"""Of a minibatch, for the locator. It has the easier task."""
_MOVE_WEIGHT = 0.5


class ExpertIteration(Agent[ExpertIterationSpec]):
    experience_depends_on = ()

    def __init__(self, setup: Setup) -> None:
        seed = int(setup.rng("network").integers(2**62))
        new_network = partial(ActorCritic, setup.job.network, VIEW_SPACES, 1, seed)
        super().__init__(replace(setup, new_network=new_network))
        self.lessons, self._viewer = Lessons(self.spec.capacity), Viewer().to(setup.device)
        self._acting = nn.ModuleDict({"network": self.network, **self.layers})

    def make_layers(self) -> dict[str, nn.Module]:
        self._locator, self._moves = Locator(), MoveHead(self.network.spec.hidden)
        return {"locator": self._locator, "moves": self._moves}

    def acting_weights(self) -> Arrays:
        return {name: to_array(tensor) for name, tensor in self._acting.state_dict().items()}

    def start_from(self, weights: Arrays) -> None:
        self._acting.load_state_dict({name: torch.tensor(a) for name, a in weights.items()})

    def experience(self) -> Iterator[Arrays]:
        return self.lessons.chunks()

    def load_experience(self, chunks: Iterable[Arrays]) -> None:
        lessons = Lessons(self.spec.capacity)
        for chunk in chunks:
            lessons.load_chunk(chunk)
        self.lessons = lessons

    def load_batch(self, unrolls: Sequence[Unroll], progress: float) -> Batch:
        return Batch(unrolls, merges=False)

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        self.lessons.add(batch)
        optimizer, steps = self.optimizers["optimizer"], self.spec.minibatches * bool(self.lessons)
        history = [self.step(optimizer, self._terms(rng), progress, rng) for _ in range(steps)]
        return {**averaged(history), "lessons": len(self.lessons)}

    def finish_batch(self, batch: Batch, progress: float) -> Report:
        self.pool_seconds = self.engine.pool_seconds
        return {"learning_rate": self.spec.learning_rate.at(progress)}

    def _terms(self, rng: np.random.Generator) -> list[Term]:
        size = self.spec.batch
        drawn = Minibatch(self.lessons, size, self.spec.augment, self.engine, rng)
        located = max(round(_LOCATED_SHARE * size), 1)

        def encode(rows: Tensor) -> Tensor:
            return features_of(drawn.views(self._viewer, rows), self.network)

        def imitation(rows: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            logits, targets = self.network.policy(features), drawn.targets[rows]
            loss = cross_entropy(logits, targets, reduction="sum") / size
            errors = smooth_l1_loss(self._moves(features), drawn.moves[rows], reduction="none")
            error = (errors * drawn.goes_on[rows, :, None]).mean(dim=(1, 2)).sum() / size
            agreement = (logits.argmax(dim=1) == targets.argmax(dim=1)).sum() / size
            metrics = {"policy_loss": loss, "move_loss": error, "agreement": agreement}
            return loss + _MOVE_WEIGHT * error, metrics

        def locate(rows: Tensor) -> Tensor:
            return self._locator(drawn.frames(rows))

        def finding(rows: Tensor, logits: Tensor) -> tuple[Tensor, Metrics]:
            places = drawn.places[rows]
            loss = cross_entropy(logits, as_pixel(places), reduction="sum") / located
            is_near = (as_place(logits.argmax(dim=1)) - places).abs().amax(dim=1) <= 2
            return loss, {"locator_loss": loss, "located": is_near.sum() / located}

        return [
            Term(np.arange(size), imitation, drawn, encode),
            Term(np.arange(located), finding, drawn, locate, drops_out=False),
        ]
