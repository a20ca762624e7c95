"""From frames as an env hands them to a user, to the observations that a policy takes."""

from typing import Any

import numpy as np

from levelfleet.core.errors import BadInput
from levelfleet.core.spaces import Spaces
from levelfleet.core.stacking import push
from levelfleet.spec.envs import EnvSpec


class FrameStacks:
    def __init__(self, spaces: Spaces, depth: int, family: type[EnvSpec]) -> None:
        self._spaces, self._depth, self._family = spaces, depth, family
        self._env_stacks = family.gives_stacks
        self._stacks = np.zeros(0)

    def push(self, frames: Any, first: Any, remembers: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's stack, and whether it begins an episode.

        The number of slots may change only where nothing is remembered of them.
        """
        frames, first = self._checked(frames, first)
        keeps_frames = self._depth > 1 and not self._env_stacks
        if len(self._stacks) != len(frames):
            if len(self._stacks) and (keeps_frames or remembers) and not first.all():
                raise BadInput(
                    f"this policy remembers {len(self._stacks)} slots but was given {len(frames)} "
                    "frames; call reset() before changing the batch size"
                )
            first = np.ones(len(frames), bool)
            self._stacks = np.zeros((len(frames), self._depth, *frames.shape[1:]), frames.dtype)
        if keeps_frames:
            self._stacks = push(self._stacks, frames, first)
            return self._stacks, first
        return frames[..., None] if self._env_stacks else frames[:, None], first

    def _checked(self, frames: Any, first: Any) -> tuple[np.ndarray, np.ndarray]:
        spaces = self._spaces
        try:
            frames = self._family.to_frames(spaces, frames)
            frames, first = np.asarray(frames), np.asarray(False if first is None else first, bool)
        except (ValueError, TypeError, LookupError) as error:
            raise BadInput(f"frames and first must be arrays, in a batch: {error}") from None
        shape = (self._depth, *spaces.frame_shape[:2]) if self._env_stacks else spaces.frame_shape
        if frames.shape[1:] != shape or frames.dtype != spaces.frame_dtype or not len(frames):
            raise BadInput(
                f"expected a batch of {spaces.frame_dtype} frames with shape "
                f"(n, {', '.join(map(str, shape))}), not {frames.dtype} with shape {frames.shape}"
            )
        if first.shape not in ((), (len(frames),)):
            raise BadInput(f"first needs one flag for each of {len(frames)} frames")
        return np.ascontiguousarray(frames), np.broadcast_to(first, len(frames))
