"""The acting step. Training, evaluation, proofs, videos, `load_policy` and exports all take it."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.code.running import running
from levelfleet.code.snapshot import Snapshot
from levelfleet.core.errors import BadInput
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.masks import dead_ends, masks_of_observations, pack, read_masks
from levelfleet.core.spaces import Spaces
from levelfleet.core.stacking import push
from levelfleet.spec.envs import EnvSpec, family_of

ILLEGAL_ACTION = (
    "the policy chose an action that the env's mask forbids; make it choose by the network's "
    "`heads`, or set env.action_masks: false"
)
_MASK_SOURCES = {
    "observation": 'observation["action_mask"]',
    "info": 'info["action_mask"]',
    "method": "the env's action_masks()",
}


class Exploration(NamedTuple):
    """How a policy's noise is drawn."""

    greedy: bool = False
    epsilon: float | np.ndarray = 0.0
    """The chance of a random action, for all slots or for each."""
    skill: int | None = None
    """By default, each episode draws one."""


class Decision(NamedTuple):
    """Each tensor has a row for each slot."""

    actions: Tensor
    """Counted from 0, or continuous and not yet clipped."""
    memory: Tensor
    logits: Tensor | None = None
    """What it chose by, if it has such a thing."""
    columns: Mapping[str, Tensor] = {}
    """What an unroll records: `log_probs`, `values`, and those that the agent's spec declares."""


class Policy(nn.Module, ABC):
    """A pure function of tensors of fixed shape, so that it can be captured and exported.

    It is made from the header of its file alone, and all that it has learnt is in `weights`.
    """

    memory_size = 0
    """Floats that a slot carries from step to step. They are zero when an episode begins."""
    episode_noise = 0
    """So many of the noise's first columns stay as they were drawn at an episode's first step."""
    skills = 1
    epsilon = 0.0
    """The chance of a random action outside training, unless it is told to be greedy."""
    code: Snapshot | None = None
    """That of its file, in which it acts, as its modules may import others only then."""
    _memory: np.ndarray
    _noise: np.ndarray
    _first: np.ndarray
    _actions: np.ndarray

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__()
        self.metadata = metadata
        """Says which env, agent, simulator build and step it came from."""
        self.spaces = Spaces.from_json(metadata["spaces"])
        self.frame_stack = metadata["frame_stack"]
        self._family = family_of(metadata["env"]["id"])
        self.env_stacks = self._family.gives_stacks and self.spaces.is_grey
        self.is_recorded = False
        """Whether anyone reads a decision's `columns`. If not, it may leave them out."""
        self.skill = 0
        """The one that `act` plays, if it was trained with several."""
        self.rng = np.random.default_rng()
        self.reset()

    def step(self, observation: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        """One action for each slot. Observations are [slots, stack, *spaces.packed_shape]."""
        return self.choose(self.encode(observation), memory, first, noise)

    def encode(self, observation: Tensor) -> Tensor:
        """The part of `step` that needs one observation alone, and so is not repeated for it."""
        return observation

    @abstractmethod
    def choose(self, features: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        """The rest of `step`. It must clear the memory of the slots that are `first`."""

    @abstractmethod
    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], exploration: Exploration
    ) -> np.ndarray:
        """All the chance that steps of this shape need, as float32 [*shape, any width]."""

    def drop_plan(self, memory: np.ndarray) -> np.ndarray:
        """The memory without any actions that it meant to play next."""
        return memory

    def use_bfloat16(self) -> None:
        """From now on it may round, where that is quicker."""

    def prepare_export(self) -> None:
        """From now on it is traced for another runtime, and its observations are float32."""

    def weights(self) -> Arrays:
        return {name: value.cpu().numpy().copy() for name, value in self.state_dict().items()}

    def load_weights(self, weights: Arrays) -> None:
        """In place, as a captured step keeps their addresses."""
        self.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def for_env(self, actions: Tensor) -> Tensor:
        """A decision's actions as the env's own space has them."""
        spaces, dtype = self.spaces, getattr(torch, self.spaces.own_dtype)
        if spaces.bounds:
            wide = torch.promote_types(dtype, torch.float32)
            actions = actions.to(wide)
            actions = actions.clamp(*actions.new_tensor(spaces.bounds))
        else:
            actions = actions.long() + torch.tensor(spaces.firsts, device=actions.device)
        return actions.to(dtype).reshape(-1, *spaces.own_shape)

    def act(
        self,
        frames: Any,
        greedy: bool = False,
        first: Any = None,
        previous_actions: Any = None,
        *,
        action_mask: Any = None,
    ) -> np.ndarray:
        """One action for each frame in a batch, given exactly as the env returns it.

        Stacked frames, a core's memory and a macro under way are kept per slot; `first` marks the
        slots whose episode has just begun. `previous_actions` says what was really played: a macro
        is given up where that was not its own action. A policy that was trained with action masks
        needs `action_mask`, with a row for each frame, unless the frames hold it.
        """
        unplanned = self.drop_plan(self._memory)
        if previous_actions is not None and not np.array_equal(unplanned, self._memory):
            strayed = (self._actions != np.asarray(previous_actions)).reshape(len(unplanned), -1)
            self._memory = np.where(strayed.any(axis=1, keepdims=True), unplanned, self._memory)
        actions = self.for_env(self.decide(frames, greedy, first, action_mask).actions).numpy()
        self._actions = actions.copy()
        return actions

    def logits(self, frames: Any, first: Any = None, *, action_mask: Any = None) -> np.ndarray:
        """As `act`, but with the policy head's outputs for each frame."""
        plan = self._memory - self.drop_plan(self._memory)
        if (logits := self.decide(frames, True, first, action_mask).logits) is None:
            raise BadInput("this policy has no logits; use act")
        # No action was played, so a macro neither begins nor moves on.
        self._memory = self.drop_plan(self._memory)
        if plan.shape == self._memory.shape:
            self._memory = self._memory + plan * ~self._first[:, None]
        return logits.numpy()

    def decide(
        self, frames: Any, greedy: bool = False, first: Any = None, action_mask: Any = None
    ) -> Decision:
        """As `act`, but with all that the step gives."""
        if self.skill not in range(self.skills):
            raise BadInput(f"this policy has no skill {self.skill!r}")
        stacks, first = self._stacks.push(frames, first, action_mask, self.memory_size > 0)
        exploration = Exploration(greedy, 0.0 if greedy else self.epsilon, self.skill)
        noise = self.draw_noise(self.rng, first.shape, exploration)
        if len(self._memory) != len(first):
            self._memory = np.zeros((len(first), self.memory_size), np.float32)
        elif self.episode_noise and self.skills == 1:  # a new `skill` holds at once
            held = np.s_[~first, : self.episode_noise]
            noise[held] = self._noise[held]
        with torch.inference_mode(), running(self.code) if self.code else nullcontext():
            decision = self.step(*map(torch.tensor, (stacks, self._memory, first, noise)))
        self._memory, self._noise, self._first = decision.memory.numpy(), noise, first
        return decision

    def reset(self) -> None:
        """Forgets every slot's past."""
        self._stacks = FrameStacks(self.spaces, self.frame_stack, self._family)
        self._memory = self._noise = np.zeros((0, 0), np.float32)
        self._actions = np.zeros(0)


class FrameStacks:
    """From frames as an env hands them to a user, to the observations that a policy takes."""

    def __init__(self, spaces: Spaces, depth: int, family: type[EnvSpec]) -> None:
        self._spaces, self._depth, self._family = spaces, depth, family
        self._env_stacks = family.gives_stacks and spaces.is_grey
        self._stacks = np.zeros(0)

    def push(
        self, frames: Any, first: Any, masks: Any, remembers: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's stack, and whether it begins an episode.

        The number of slots may change only where nothing is remembered of them.
        """
        masks = masks_of_observations(frames) if masks is None and self._spaces.mask else masks
        frames, first = self._checked(frames, first)
        masks = self._checked_masks(masks, len(frames))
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
            stacks = self._stacks = push(self._stacks, frames, first)
        else:
            stacks = frames[..., None] if self._env_stacks else frames[:, None]
        if masks is not None:  # only the newest frame's is read
            stacks = np.stack([pack(each, masks) for each in stacks.swapaxes(0, 1)], axis=1)
        return stacks, first

    def _checked_masks(self, given: Any, count: int) -> np.ndarray | None:
        if not (spaces := self._spaces).mask:
            if given is not None:
                raise BadInput("this policy was trained without action masks; give it none")
            return None
        if given is None:
            raise BadInput(
                "this policy was trained with action masks; give action_mask=, with a row for each "
                f"observation, from {_MASK_SOURCES[spaces.mask]}"
            )
        try:
            masks = read_masks(spaces, given, count)
        except ValueError as error:
            raise BadInput(str(error)) from None
        # A vector env that resets a step later asks for an action at an episode's end, too.
        if (is_dead := dead_ends(spaces, masks)).any():
            warnings.warn("an action mask allows no action, so its row may get any", stacklevel=5)
        return masks | is_dead[:, None]

    def _checked(self, frames: Any, first: Any) -> tuple[np.ndarray, np.ndarray]:
        spaces = self._spaces
        try:
            frames = frames if self._env_stacks else self._family.to_frames(spaces, frames)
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
