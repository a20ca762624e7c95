"""The behaviour-cloning loss: cross-entropy with the choices in replays."""

import os

import numpy as np
from torch import Tensor

from levelfleet.algorithms import losses
from levelfleet.algorithms.demonstrations import Demonstrations
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.errors import TaskError
from levelfleet.replays import Replays
from levelfleet.spec.parts import CloningSpec
from levelfleet.spec.schedules import Schedule

_SHARE_OF_MEMORY = 0.6


class Cloning:
    def __init__(
        self, spec: CloningSpec, engine: Engine, replays: Replays, entropy: Schedule | None
    ) -> None:
        """`entropy` is the weight of a bonus, for an agent with no loss of its own."""
        self._spec, self._engine, self._entropy = spec, engine, entropy
        _check_fits_memory(replays)
        trajectories = (replays[index] for index in range(len(replays)))
        self._shown = Demonstrations(trajectories, engine.network.frame_stack)

    def begin_update(self, rng: np.random.Generator) -> None:
        pass

    def term(self, progress: float, rng: np.random.Generator) -> Term:
        size, weight = self._spec.batch, self._spec.weight.at(progress)
        bonus = self._entropy.at(progress) if self._entropy else 0.0
        steps = rng.integers(len(self._shown.choices), size=size)
        choices = self._engine.tensor(self._shown.choices[steps])

        def loss(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            logits = self._engine.network.policy(features)
            log_probs, entropy = losses.log_prob_and_entropy(logits, choices[members])
            shares = {
                "bc_loss": -log_probs.sum() / size,
                "bc_accuracy": (logits.argmax(dim=1) == choices[members]).sum() / size,
            }
            return weight * (shares["bc_loss"] - bonus * entropy.sum() / size), shares

        return Term(steps, loss, self._shown)


def _check_fits_memory(replays: Replays) -> None:
    frame = np.empty(replays.metadata["frame_shape"], replays.metadata["frame_dtype"])
    needed = frame.nbytes * sum(episode.length for episode in replays.episodes)
    if needed > _SHARE_OF_MEMORY * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise TaskError(
            f"the replays unpack to {needed / 1e9:.1f} GB, which is too much for the learner's "
            "memory; record fewer episodes"
        )
