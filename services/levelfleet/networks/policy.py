"""The policy file: one float32 safetensors file that holds all that is needed to act."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from levelfleet.envs.base import Arrays, Spaces
from levelfleet.errors import BadInput, TaskError
from levelfleet.networks.actor_critic import ActorCritic, sample_actions
from levelfleet.networks.stacking import push
from levelfleet.policy_format import POLICY_FORMAT
from levelfleet.spec.networks import resolve_network


class Policy:
    """A trained policy. `metadata` says which env, simulator build and step it came from."""

    def __init__(self, network: ActorCritic, metadata: dict[str, Any], seed: int | None = None):
        self.network = network
        self.metadata = metadata
        self._rng = np.random.default_rng(seed)
        self._env_stacks = metadata["env"]["id"].startswith("atari/")
        self._stacks: np.ndarray | None = None

    def act(
        self, frames: Any, greedy: bool = False, first: Any = None, previous_actions: Any = None
    ) -> np.ndarray:
        """One action for each frame in a batch, given exactly as the env returns it.

        A policy that stacks frames keeps them per slot; `first` marks the slots whose episode has
        just begun. `previous_actions` says what was really played; these networks do not use it.
        """
        logits = self.logits(frames, first)
        return logits.argmax(axis=1) if greedy else sample_actions(logits, self._rng)

    def logits(self, frames: Any, first: Any = None) -> np.ndarray:
        """As `act`, but with a row of logits for each frame."""
        if isinstance(frames, Mapping) and "rgb" in frames:  # as Procgen's `observe` gives them
            frames = frames["rgb"]
        try:
            frames, first = np.asarray(frames), np.asarray(False if first is None else first, bool)
        except (ValueError, TypeError) as error:
            raise BadInput(f"frames and first must be arrays: {error}") from None
        stacks = self._observe(frames, first)
        with torch.inference_mode():
            return self.network(torch.tensor(stacks))[0].numpy()

    def reset(self) -> None:
        """Forgets every slot's past."""
        self._stacks = None

    def _observe(self, frames: np.ndarray, first: np.ndarray) -> np.ndarray:
        spaces, depth = self.network.spaces, self.network.frame_stack
        shape = (depth, *spaces.frame_shape[:2]) if self._env_stacks else spaces.frame_shape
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
        if self._env_stacks:
            return frames[..., None]
        if depth == 1:
            return frames[:, None]
        if self._stacks is None or first.all():
            self._stacks = np.zeros((len(frames), depth, *shape), frames.dtype)
        if len(self._stacks) != len(frames):
            raise BadInput(
                f"this policy remembers {len(self._stacks)} slots but was given {len(frames)} "
                "frames; call reset() before changing the batch size"
            )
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
        spaces = Spaces(
            **header["spaces"] | {"frame_shape": tuple(header["spaces"]["frame_shape"])}
        )
        network = ActorCritic(resolve_network(header["network"]), spaces, header["frame_stack"])
        network.load_weights(weights)
        return Policy(network, header, seed)
    except BadInput:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, TaskError) as error:
        raise BadInput(f"its header does not describe its weights ({error})") from None
