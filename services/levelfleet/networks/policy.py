"""The policy file: one float32 safetensors file that holds all that is needed to act."""

import os
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from levelfleet.envs.base import Arrays
from levelfleet.envs.structure import flatten
from levelfleet.errors import BadInput, TaskError
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.policy_format import POLICY_FORMAT
from levelfleet.spaces import Spaces
from levelfleet.spec.networks import Heads, resolve_network
from levelfleet.stacking import push


class Policy:
    """A trained policy. `metadata` says which env, simulator build and step it came from."""

    _memory: np.ndarray
    _actions: np.ndarray | None

    def __init__(self, network: ActorCritic, metadata: dict[str, Any], seed: int | None = None):
        self.network = network
        self.metadata = metadata
        self.skill = 0
        """The one that it plays, if it was trained with several."""
        self._rng = np.random.default_rng(seed)
        self.env_stacks = metadata["env"]["id"].startswith("atari/")
        self.reset()

    def act(
        self, frames: Any, greedy: bool = False, first: Any = None, previous_actions: Any = None
    ) -> np.ndarray:
        """One action for each frame in a batch, given exactly as the env returns it.

        Stacked frames, a core's memory and a macro under way are kept per slot; `first` marks the
        slots whose episode has just begun. `previous_actions` says what was really played: a macro
        is given up where that was not its own action.
        """
        network, outputs = self.network, self.logits(frames, first)
        if greedy or network.head_spec.is_greedy:
            actions = network.distribution.mode(outputs)
        else:
            actions = network.distribution.sample(outputs, self._rng)
        if bounds := network.spaces.bounds:
            return actions.clip(*bounds).astype(np.float32)
        if network.macros:
            if previous_actions is not None and self._actions is not None:
                for slot in np.flatnonzero(
                    self._actions + network.spaces.first_action != previous_actions
                ):
                    self._pending[slot].clear()
            actions = np.array(list(map(network.macros.play, actions.tolist(), self._pending)))
            self._actions = actions.copy()
        return actions.astype(np.int64) + network.spaces.first_action

    def logits(self, frames: Any, first: Any = None) -> np.ndarray:
        """As `act`, but with the policy head's outputs for each frame."""
        network = self.network
        try:
            if network.spaces.fields:
                frames = flatten(network.spaces.fields, frames)
            elif isinstance(frames, Mapping) and "rgb" in frames:  # as Procgen's `observe` gives
                frames = frames["rgb"]
            frames, first = np.asarray(frames), np.asarray(False if first is None else first, bool)
        except (ValueError, TypeError, LookupError) as error:
            raise BadInput(f"frames and first must be arrays, in a batch: {error!r}") from None
        if self.skill not in range(network.head_spec.skills or 1):
            raise BadInput(f"this policy has no skill {self.skill!r}")
        stacks = self._observe(frames, first)
        with torch.inference_mode():
            skills = torch.full((len(stacks),), self.skill)
            outputs, memory = network.decide(
                torch.tensor(stacks), torch.tensor(self._memory), skills
            )
        self._memory = memory.numpy()
        return outputs.numpy()

    def reset(self) -> None:
        """Forgets every slot's past."""
        self._begin(0)

    def _begin(self, slots: int) -> None:
        network, spaces = self.network, self.network.spaces
        depth = 0 if self.env_stacks or network.frame_stack == 1 else network.frame_stack
        self._stacks = np.zeros((slots, depth, *spaces.frame_shape), spaces.frame_dtype)
        self._memory = np.zeros((slots, network.memory_size), np.float32)
        self._pending: list[deque[int]] = [deque() for _ in range(slots)]
        self._actions = None

    def _observe(self, frames: np.ndarray, first: np.ndarray) -> np.ndarray:
        spaces, depth = self.network.spaces, self.network.frame_stack
        shape = (depth, *spaces.frame_shape[:2]) if self.env_stacks else spaces.frame_shape
        if spaces.frame_dtype == "float32" and frames.dtype.kind in "fi":
            frames = frames.astype(np.float32)
        if frames.shape[1:] != shape or frames.dtype != spaces.frame_dtype or not len(frames):
            raise BadInput(
                f"expected a batch of {spaces.frame_dtype} frames with shape "
                f"(n, {', '.join(map(str, shape))}), not {frames.dtype} with shape {frames.shape}"
            )
        frames = np.ascontiguousarray(frames)
        if frames.dtype.kind == "f" and not np.isfinite(frames).all():
            raise BadInput("the frames hold NaN or infinity")
        if first.shape not in ((), (len(frames),)):
            raise BadInput(f"first needs one flag for each of {len(frames)} frames")
        first = np.broadcast_to(first, len(frames))
        has_past = self._stacks.size or self._memory.size or (self.network.macros and self._pending)
        if not has_past or first.all():
            self._begin(len(frames))
        if len(self._stacks) != len(frames):
            raise BadInput(
                f"this policy remembers {len(self._stacks)} slots but was given {len(frames)} "
                "frames; call reset() before changing the batch size"
            )
        self._memory = self._memory * ~first[:, None]
        for slot in np.flatnonzero(first):
            self._pending[slot].clear()
        if self.env_stacks or depth == 1:
            return frames[..., None] if self.env_stacks else frames[:, None]
        self._stacks = push(self._stacks, frames, first)
        return self._stacks


def dump_policy(
    network: ActorCritic, metadata: dict[str, Any], weights: Arrays | None = None
) -> bytes:
    """`weights` stand in for the network's own."""
    header = metadata | {
        "network": network.spec.model_dump(mode="json"),
        "spaces": asdict(network.spaces),
        "frame_stack": network.frame_stack,
        "heads": network.head_spec._asdict(),
    }
    return POLICY_FORMAT.dumps(header, weights or network.weights())


def load_policy(path: str | os.PathLike[str], seed: int | None = None) -> Policy:
    """Opens a policy file. It needs no cluster. `seed` fixes the actions that it samples."""
    try:
        data = Path(path).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"cannot read the policy {path}: {reason}") from None
    try:
        return policy_from_bytes(data, seed)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def policy_from_bytes(data: bytes, seed: int | None = None) -> Policy:
    try:
        header, weights = POLICY_FORMAT.loads(data)
        spec, spaces = resolve_network(header["network"]), Spaces.from_json(header["spaces"])
        heads = Heads(**header.get("heads", {}))
        network = ActorCritic(spec, spaces, header["frame_stack"], heads=heads)
        network.load_weights(weights)
        return Policy(network, header, seed)
    except BadInput:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, TaskError) as error:
        raise BadInput(f"its header does not describe its weights ({error})") from None
