"""The encoder as an actor runs it: on the actor's device, in the job's precision."""

from copy import deepcopy

import numpy as np
import torch

from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.devices import autocast, upload, uses_bfloat16


class Inference:
    """`network` stays on the CPU in float32, for its heads and for trials."""

    def __init__(self, network: ActorCritic, device: torch.device, precision: str) -> None:
        self.network, self._device = network, device
        self._bfloat16 = uses_bfloat16(precision, device)
        self._copy = network
        if self._bfloat16 or device.type != "cpu":
            self._copy = deepcopy(network).to(device)
        if self._bfloat16:
            # The first layer may scale its weights, which must come before they are rounded.
            for encoder in filter(None, (self._copy.encoder, self._copy.value_encoder)):
                encoder[1:].bfloat16()

    def refresh(self) -> None:
        """Takes over the network's present weights."""
        if self._copy is not self.network:
            self._copy.load_state_dict(self.network.state_dict())

    def encode(self, stacks: np.ndarray) -> np.ndarray:
        with autocast(self._device, self._bfloat16):
            return self._copy.encode(upload(stacks, self._device)).float().cpu().numpy()
