"""Takes a policy's step on a CPU, from arrays, and does not encode an observation twice."""

import math
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from levelfleet.policies.policy import Decision, Policy

_MOST_BYTES = 32 * 1024 * 1024
_FEWEST_REPEATS = 0.04


class Inputs(NamedTuple):
    """What `Policy.step` takes."""

    observation: np.ndarray
    memory: np.ndarray
    first: np.ndarray
    noise: np.ndarray


class EagerStep:
    """For one set of weights. Its choices depend on the data alone, so its bits repeat."""

    def __init__(self, policy: Policy, probe_steps: float = math.inf) -> None:
        """It stops looking for repeats if so many steps have shown hardly any."""
        self._policy, self._probe_steps = policy, probe_steps
        self._known: dict[bytes, np.ndarray] | None = {} if probe_steps else None
        self._steps = self._seen = self._encoded = 0

    @torch.inference_mode()
    def __call__(self, inputs: Inputs) -> Decision:
        if self._known is None:
            return self._policy.step(*map(torch.from_numpy, inputs))
        features = self._encode(np.ascontiguousarray(inputs.observation), self._known)
        self._steps += 1
        if self._steps == self._probe_steps and self._encoded > (1 - _FEWEST_REPEATS) * self._seen:
            self._known = None
        return self._policy.choose(features, *map(torch.from_numpy, inputs[1:]))

    def _encode(self, stacks: np.ndarray, known: dict[bytes, np.ndarray]) -> Tensor:
        if known and len(known) * next(iter(known.values())).nbytes > _MOST_BYTES:
            known.clear()
        keys = [xxhash.xxh3_128_digest(stack) for stack in stacks]
        new = {key: slot for slot, key in enumerate(keys) if key not in known}
        self._seen, self._encoded = self._seen + len(keys), self._encoded + len(new)
        if new:
            unseen = stacks if len(new) == len(keys) else stacks[list(new.values())]
            features = self._policy.encode(torch.from_numpy(unseen))
            known.update(zip(new, features.numpy(), strict=True))
            if unseen is stacks:
                return features
        return torch.from_numpy(np.array([known[key] for key in keys]))
