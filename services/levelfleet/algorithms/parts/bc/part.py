"""The behaviour-cloning loss: cross-entropy with the choices in replays."""

import os

import numpy as np
from torch import Tensor

from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.demonstrations import Demonstrations
from levelfleet.core.errors import TaskError
from levelfleet.envs.replays import Replays
from levelfleet.spec.parts import CloningSpec
from levelfleet.spec.schedules import Schedule

_SHARE_OF_MEMORY = 0.6


class Cloning(Part):
    def __init__(
        self, spec: CloningSpec, engine: Engine, replays: Replays, entropy: Schedule | None
    ) -> None:
        """`entropy` is the weight of a bonus, for an agent with no loss of its own."""
        super().__init__(engine)
        self._spec, self._entropy = spec, entropy
        _check_fits_memory(replays)
        trajectories = (replays[index] for index in range(len(replays)))
        self._shown = Demonstrations(trajectories, engine.network.frame_stack)

    def terms(self, rng: np.random.Generator) -> list[Term]:
        network, progress = self.engine.network, self.progress
        size, weight = self._spec.batch, self._spec.weight.at(progress)
        bonus = self._entropy.at(progress) if self._entropy else 0.0
        steps = rng.integers(len(self._shown.choices), size=size)
        choices = self.engine.tensor(self._shown.choices[steps])

        def loss(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            outputs = network.policy(features)
            log_probs, entropy = network.distribution.log_prob_and_entropy(
                outputs, choices[members]
            )
            shares = {"bc_loss": -log_probs.sum() / size}
            if not network.spaces.bounds:
                shares["bc_accuracy"] = (outputs.argmax(dim=1) == choices[members]).sum() / size
            return weight * (shares["bc_loss"] - bonus * entropy.sum() / size), shares

        return [Term(steps, loss, self._shown, network.embed)]


def _check_fits_memory(replays: Replays) -> None:
    frame = np.empty(replays.metadata["frame_shape"], replays.metadata["frame_dtype"])
    needed = frame.nbytes * sum(episode.length for episode in replays.episodes)
    if needed > _SHARE_OF_MEMORY * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise TaskError(
            f"the replays unpack to {needed / 1e9:.1f} GB, which is too much for the learner's "
            "memory; record fewer episodes"
        )
