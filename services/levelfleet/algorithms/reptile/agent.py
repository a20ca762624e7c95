"""Reptile (Nichol et al., 2018), with PPO as the inner learner.

The network adapts to a few levels. The shared weights then move part of the way to where it got,
and it starts from them on other levels. The shared weights are the job's policy.
"""

from copy import deepcopy

import numpy as np
import torch
from torch import nn

from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.ppo.agent import PPO
from levelfleet.algorithms.reptile.spec import ReptileSpec
from levelfleet.core.formats.tensors import Arrays, prefixed, under


class Reptile(PPO[ReptileSpec]):
    is_capturable = True

    def make_layers(self) -> dict[str, nn.Module]:
        self._shared = nn.ParameterList(deepcopy(list(self.network.parameters())))
        return {"shared": self._shared.requires_grad_(False)}

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        metrics = super().update(batch, progress, rng)
        if (self.updates + 1) % self.spec.inner_updates == 0:
            with torch.no_grad():
                for shared, adapted in zip(self._shared, self.network.parameters(), strict=True):
                    adapted.copy_(shared.lerp_(adapted, self.spec.meta_rate.at(progress)))
            # Momentum would carry one task's direction into the next.
            for moments in self.optimizers["optimizer"].state.values():
                moments["exp_avg"].zero_()
        return metrics

    def start_from(self, weights: Arrays) -> None:
        super().start_from(weights)
        for shared, given in zip(self._shared, self.network.parameters(), strict=True):
            shared.copy_(given.detach())

    def state(self) -> Arrays:
        state = super().state()
        places = {each: index for index, each in enumerate(self.network.parameters())}
        named = self.network.named_parameters(remove_duplicate=False)  # tied weights have two names
        shared = {name: state[f"layers/shared.{places[each]}"] for name, each in named}
        return state | prefixed("policy", under("network", state) | shared)
