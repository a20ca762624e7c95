"""Takes a policy's step from arrays: eagerly on a CPU, or as a graph for many shards."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from levelfleet.core.formats.tensors import Arrays
from levelfleet.policies.cuda.capture import Captured, captures, is_safe_to_capture
from levelfleet.policies.cuda.streams import PrivateStream
from levelfleet.policies.devices import uses_bfloat16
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


Infer = Callable[[Sequence[Inputs]], Arrays]
"""Takes one step for all of them. It gives `actions`, `memory` and the columns, end to end."""


class Inference:
    def __init__(
        self, policy: Policy, device: torch.device, precision: str, warn: Callable[[str], None]
    ) -> None:
        self.policy, self.is_captured = policy.to(device), captures(device)
        policy.is_recorded = True
        if uses_bfloat16(precision, device):
            policy.use_bfloat16()
        self._device, self._on_gpu = device, device.type == "cuda"
        self._captured = Captured(self._step, name="the acting step", device=device, warn=warn)
        if not is_safe_to_capture(policy):
            self._captured.give_up("its policy, or a layer of it, does not set is_capturable")
        self._inputs: dict[int, dict[str, Tensor]] = {}
        self._outputs: dict[int, dict[str, Tensor]] = {}
        # Envs stand still until a step is back, so it goes ahead of updates in this process.
        self.stream = PrivateStream(device, urgent=True)
        # To spin until then would take a core from them.
        self._done = torch.cuda.Event(blocking=True) if self._on_gpu else None

    def load(self, weights: Arrays) -> None:
        with self.stream.entered():
            self.policy.load_weights(weights)

    def begin(self, probe_steps: int) -> Infer:
        """For steps with the present weights. A CPU looks for repeats for at least so many."""
        if self.is_captured:
            return self._launch
        step = EagerStep(self.policy, probe_steps)

        def infer(parts: Sequence[Inputs]) -> Arrays:
            merged = (
                Inputs(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else parts[0]
            )
            return {name: tensor.numpy() for name, tensor in _flat(step(merged)).items()}

        return infer

    def _launch(self, parts: Sequence[Inputs]) -> Arrays:
        """Rows are padded to a power of two, so that a few graphs serve batches of any size."""
        rows = sum(len(part.first) for part in parts)
        size = 1 << (rows - 1).bit_length()
        if size not in self._inputs:
            named = parts[0]._asdict().items()
            self._inputs[size] = {n: self._staging(torch.tensor(a), size) for n, a in named}
        inputs = self._inputs[size]
        for staging, arrays in zip(inputs.values(), zip(*parts, strict=True), strict=True):
            np.concatenate(arrays, out=staging.numpy()[:rows])
        with self.stream.entered():
            found = self._captured(inputs)
            if size not in self._outputs:
                self._outputs[size] = {n: self._staging(t, size) for n, t in found.items()}
            for name, staging in self._outputs[size].items():
                staging.copy_(found[name], non_blocking=True)
            if self._done:
                self._done.record(torch.cuda.current_stream(self._device))
                self._done.synchronize()
        return {name: tensor.numpy()[:rows].copy() for name, tensor in self._outputs[size].items()}

    @torch.no_grad()
    def _step(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return _flat(self.policy.step(*(inputs[name] for name in Inputs._fields)))

    def _staging(self, like: Tensor, rows: int) -> Tensor:
        return torch.zeros(rows, *like.shape[1:], dtype=like.dtype, pin_memory=self._on_gpu)


def split(found: Arrays, parts: Sequence[Inputs]) -> list[Arrays]:
    """Each part's rows of what `Infer` gave."""
    each, end = [], 0
    for part in parts:
        rows = slice(end, end := end + len(part.first))
        each.append({name: array[rows] for name, array in found.items()})
    return each


def _flat(decision: Decision) -> dict[str, Tensor]:
    return {"actions": decision.actions, "memory": decision.memory, **decision.columns}
