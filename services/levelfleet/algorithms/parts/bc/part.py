"""The behaviour-cloning loss: cross-entropy with the choices in replays."""

import os
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.bc.spec import CloningSpec
from levelfleet.algorithms.parts.demonstrations import Demonstrations
from levelfleet.core.errors import TaskError
from levelfleet.envs.replays import Replays

_SHARE_OF_MEMORY = 0.6


class Cloning(Part[CloningSpec]):
    def build(self) -> None:
        _check_fits_memory(replays := self.setup.replays[self.spec.replays])
        trajectories = (replays[index] for index in range(len(replays)))
        network = self.engine.network
        if tuple(replays.metadata["frame_shape"]) != network.spaces.frame_shape:
            raise TaskError(
                "the replays' policy saw the action mask as an input; set env.action_masks: false"
            )
        mask_size = network.spaces.actions if network.spaces.mask else 0
        self._shown = Demonstrations(trajectories, network.frame_stack, mask_size)

    def terms(self, rng: np.random.Generator) -> list[Term]:
        network, size = self.engine.network, self.spec.batch
        # An agent with no loss of its own has its entropy bonus here.
        agent: Any = self.setup.job.algorithm
        bonus = 0.0 if agent.learns_from_its_envs else agent.entropy.at(self.progress)
        steps = rng.integers(len(self._shown.choices), size=size)
        choices, has_masks = self.engine.tensor(self._shown.choices[steps]), network.spaces.mask

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            outputs = network.heads(features)[0] if has_masks else network.policy(features)
            log_probs, entropy = network.distribution.log_prob_and_entropy(
                outputs, choices[indices]
            )
            shares = {"bc_loss": -log_probs.sum() / size}
            if not network.spaces.bounds:
                best = network.distribution.sample(outputs, outputs.new_zeros(()))
                shares["bc_accuracy"] = (best == choices[indices]).sum() / choices.numel()
            return self.weight * (shares["bc_loss"] - bonus * entropy.sum() / size), shares

        encode = partial(network.encode, only="policy") if has_masks else network.embed
        return [Term(steps, loss, self._shown, encode)]


def _check_fits_memory(replays: Replays) -> None:
    frame = np.empty(replays.metadata["frame_shape"], replays.metadata["frame_dtype"])
    needed = frame.nbytes * sum(episode.length for episode in replays.episodes)
    if needed > _SHARE_OF_MEMORY * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise TaskError(
            f"the replays unpack to {needed / 1e9:.1f} GB, which is too much for the learner's "
            "memory; record fewer episodes"
        )
